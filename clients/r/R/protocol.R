# The Open Inference Protocol, with its binary tensor extension.

run_inference <- function(connection, datatype, shape, bytes, names = NULL) {
  json <- charToRaw(sprintf(
    '{"inputs":[{"name":"images","datatype":"%s","shape":[%s],"parameters":{"binary_data_size":%d}}]}',
    datatype, toString(as.integer(shape)), length(bytes)
  ))
  headers <- list("Inference-Header-Content-Length" = as.character(length(json)))
  result <- send_request(connection, "/infer", c(json, bytes), headers, names)
  missing_values <- rep(NA, shape[1])
  columns <- list(confidence = missing_values, suspicious = missing_values, suspicion = missing_values)
  for (output in result$outputs) {
    if (output$name != "logits") columns[[output$name]] <- unlist(output$data)
  }
  c(columns, list(release = rep(as.integer(result$model_version), shape[1])))
}

# Send a request and return its parsed response. `names` identify the images of `body` in error messages.
send_request <- function(connection, path, body = NULL, headers = list(), names = NULL) {
  if (!is.null(connection$server)) relay_log(connection$server)
  # A handle keeps its connection open, which a forked process must not share.
  if (!identical(connection$pid, Sys.getpid())) {
    connection$handle <- curl::new_handle()
    connection$pid <- Sys.getpid()
  }
  handle <- connection$handle
  curl::handle_reset(handle)
  curl::handle_setopt(handle, connecttimeout = 10, timeout = 600, followlocation = FALSE)
  if (grepl("^https?://(127\\.0\\.0\\.1|localhost|\\[::1\\])[:/]", connection$url)) {
    curl::handle_setopt(handle, noproxy = "*")
  }
  if (!is.null(body)) curl::handle_setopt(handle, post = TRUE, postfieldsize = length(body), postfields = body)
  if (length(connection$token) && nzchar(connection$token)) headers$Authorization <- paste("Bearer", connection$token)
  curl::handle_setheaders(handle, .list = c(headers, "Content-Type" = "application/octet-stream"))

  response <- tryCatch(curl::curl_fetch_memory(paste0(connection$url, path), handle), error = function(error) {
    stop_hoplite("Cannot reach ", connection$url, ": ", conditionMessage(error), ". Check that the server is running.")
  })
  result <- tryCatch(parse_utf8_json(response$content), error = function(error) NULL)
  if (!is.list(result) || (response$status_code != 200 && !is.character(result$error))) {
    stop_hoplite(
      connection$url, " returned status ", response$status_code, " with an invalid body. ",
      "Check that the URL is that of a Hoplite server."
    )
  }
  if (response$status_code != 200) stop_hoplite(insert_image_name(result$error, names))
  result
}

parse_utf8_json <- function(bytes) {
  text <- rawToChar(bytes)
  Encoding(text) <- "UTF-8"
  jsonlite::parse_json(text)
}

insert_image_name <- function(error, names) {
  groups <- regmatches(error, regexec("^Cannot read image ([0-9]+)(.*)", error))[[1]]
  if (length(groups) && length(names)) paste0("Cannot read ", names[as.integer(groups[2])], groups[3]) else error
}
