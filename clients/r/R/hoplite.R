hoplite_start <- function(name, options = character()) {
  stopifnot(is.character(name), length(name) == 1)
  server <- start_server(c(options, "--", name))
  new_hoplite(name, server$url, server$token, server)
}

hoplite_connect <- function(name, url = "http://127.0.0.1:8000", token = Sys.getenv("HOPLITE_TOKEN")) {
  stopifnot(is.character(name), length(name) == 1)
  new_hoplite(name, url, trimws(token), NULL)
}

new_hoplite <- function(name, url, token, server) {
  # An environment, so that str() does not show the token.
  connection <- list2env(list(
    url = paste0(sub("/+$", "", url), "/v2/models/", curl::curl_escape(name)),
    token = token,
    server = server
  ), parent = emptyenv())
  classes <- unlist(send_request(connection, "")$classes)
  structure(list(name = name, classes = classes, connection = connection), class = "hoplite")
}

predict.hoplite <- function(object, newdata, ...) {
  chkDots(...)
  classify <- if (is.array(newdata)) classify_pixels else classify_files
  batch_results <- classify(object$connection, newdata)
  combine_column <- function(name, prototype) c(prototype, unlist(lapply(batch_results, `[[`, name), use.names = FALSE))
  labels <- combine_column("label", character())
  data.frame(
    label = factor(labels, union(object$classes, labels)), # a later release may have more classes
    confidence = combine_column("confidence", numeric()),
    suspicious = combine_column("suspicious", logical()),
    suspicion = combine_column("suspicion", numeric()),
    release = combine_column("release", integer())
  )
}

print.hoplite <- function(x, ...) {
  cat("<hoplite ", x$name, ": ", length(x$classes), " classes, at ", x$connection$url, ">\n", sep = "")
  invisible(x)
}

close.hoplite <- function(con, ...) {
  if (!is.null(con$connection$server)) stop_server(con$connection$server)
  invisible()
}

stop_hoplite <- function(...) {
  stop(errorCondition(paste0(...), class = "hoplite_error"))
}
