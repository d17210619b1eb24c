from .data import SuperResolutionDataModule as SuperResolutionDataModule
from .metrics import PSNR as PSNR
from .metrics import SSIM as SSIM
from .module import SuperResolutionModule as SuperResolutionModule
from .networks import EDSR as EDSR
from .networks import RCAN as RCAN
from .predictor import Upscaled as Upscaled
from .predictor import Upscaler as Upscaler
