# Encoding of images as batched inference requests.

max_batch_images <- 256
max_batch_bytes <- 32 * 2^20
max_file_bytes <- 200 * 2^20

classify_files <- function(connection, files) {
  if (is.raw(files)) files <- list(files)
  if (is.factor(files)) files <- as.character(files)
  are_paths <- is.character(files)
  if (!are_paths && !(is.list(files) && all(vapply(files, is.raw, NA)))) {
    stop_hoplite("`newdata` must be paths, raw file contents or an array, not ", class(files)[1], ".")
  }
  names <- if (are_paths) files else paste("image", seq_along(files))
  sizes <- if (are_paths) file.size(files) else as.numeric(lengths(files))
  if (are_paths) stop_if_unreadable(names, is.na(sizes) | dir.exists(files), "there is no such file")
  stop_if_unreadable(names, sizes > max_file_bytes, paste("it exceeds the limit of", max_file_bytes / 2^20, "MiB"))
  lapply(split_into_batches(sizes), function(batch) {
    contents <- if (are_paths) Map(readBin, files[batch], "raw", sizes[batch]) else files[batch]
    length_prefixes <- matrix(writeBin(lengths(contents, FALSE), raw(), endian = "little"), 4)
    payload <- unlist(rbind(asplit(length_prefixes, 2), contents), use.names = FALSE)
    run_inference(connection, "BYTES", length(batch), payload, names[batch])
  })
}

classify_pixels <- function(connection, pixels) {
  if (!is.raw(pixels) && !is.double(pixels)) {
    stop_hoplite("The scale of ", typeof(pixels), " pixels is ambiguous. Pass doubles from 0 to 1, or raw bytes.")
  }
  shape <- dim(pixels)
  shape <- switch(length(shape), NULL, c(1L, shape, 1L), c(1L, shape), shape)
  if (is.null(shape) || !shape[4] %in% c(1, 3, 4)) {
    stop_hoplite(
      "`newdata` has dimensions ", toString(dim(pixels)), ". ",
      "It must be height x width, height x width x channels, or images x height x width x channels."
    )
  }
  dim(pixels) <- shape
  lapply(split_into_batches(rep(4 * prod(shape[-1]), shape[1])), function(batch) {
    row_major <- as.vector(aperm(pixels[batch, , , , drop = FALSE]))
    bytes <- if (is.raw(pixels)) row_major else writeBin(row_major, raw(), size = 4, endian = "little")
    run_inference(connection, if (is.raw(pixels)) "UINT8" else "FP32", c(length(batch), shape[-1]), bytes)
  })
}

# Split the indices of `sizes` into runs that fit the image and byte limits of one request.
split_into_batches <- function(sizes) {
  offsets <- cumsum(sizes) - sizes
  indices <- seq_along(sizes)
  split(indices, (indices - 1) %/% max_batch_images + offsets %/% max_batch_bytes)
}

stop_if_unreadable <- function(names, is_unreadable, reason) {
  if (any(is_unreadable)) stop_hoplite("Cannot read ", names[which(is_unreadable)[1]], ": ", reason, ".")
}
