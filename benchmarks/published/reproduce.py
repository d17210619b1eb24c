"""Each published figure beside ours. It fails if one is out of tolerance. Run it as `make reproduce DATA=…`.

On two CPU cores it takes an hour and a half, nearly all for the three trainings. It continues after a stop.
"""

import os
import sys
import traceback
from pathlib import Path

from benchmarks.common import parser, print_table
from benchmarks.published import scores, steps
from benchmarks.published.sources import DATA_VARIABLE, Proof

PROOFS = (
    *(scores.cifar10_airbench, scores.t91_fsrcnn),
    *(steps.imagenet_resnet, steps.imagenet_resnet_v2, steps.imagenet_deit),
    *(scores.resnet20, scores.mobilefacenet, scores.osnet, scores.fast_reid),
    *(scores.imdn, scores.dncnn, scores.mcunet),
)


def main(line: list[str] | None = None) -> int:
    arguments, names = parser(__doc__), [proof.__name__ for proof in PROOFS]
    arguments.add_argument("--only", nargs="+", choices=names, default=names, help="the proofs to run")
    arguments.add_argument("--runs", type=Path, default=Path("outputs/reproduce"), help="where the trainings are kept")
    given, rows = arguments.parse_args(line), list[Proof]()
    os.environ[DATA_VARIABLE] = str(data := given.data.resolve())
    for proof in (proof for proof in PROOFS if proof.__name__ in given.only):
        try:
            rows += proof(data, given.runs.resolve())
        except Exception as error:  # One missing data set should not cost the other rows.
            traceback.print_exc()
            rows.append(Proof(proof.__name__, "", str(error).partition("\n")[0][:160], False))
    print_table(["What", "Theirs", "Ours", "Holds"], [[*row[:3], "yes" if row.holds else "NO"] for row in rows])
    return int(not all(row.holds for row in rows))


if __name__ == "__main__":
    sys.exit(main())
