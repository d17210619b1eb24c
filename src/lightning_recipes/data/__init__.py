"""Reading files as samples: images, listing, sampling, labels, formats and splits."""
