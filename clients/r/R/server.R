# A `hoplite serve` child process. It stops when its stdin closes, so it cannot outlive R.

# Stdin pipes by log file. R would otherwise close the pipe of an unreferenced server itself, with a warning.
pipes <- new.env()
exit_marker <- "hoplite-has-exited"

start_server <- function(arguments) {
  program <- Sys.getenv("HOPLITE_COMMAND", "hoplite")
  if (!nzchar(Sys.which(program))) {
    stop_hoplite(
      "Cannot run ", program, ". Install hoplite-antivirus with pip, or set HOPLITE_COMMAND to the hoplite executable."
    )
  }
  server <- list2env(list(log = tempfile("hoplite"), log_offset = 0, owner_pid = Sys.getpid()))
  file.create(server$log)
  library_path <- paste0("LD_LIBRARY_PATH=", get_user_library_path())
  base_command <- c("env", library_path, program, "serve", "--as-child", "--port", "0")
  command <- paste(shQuote(c(base_command, arguments)), collapse = " ")
  log <- shQuote(server$log)
  pipes[[server$log]] <- pipe(paste("(", command, "; echo", exit_marker, ") >>", log, "2>&1"), "w")
  reg.finalizer(server, stop_server, onexit = TRUE)

  startup_log <- character()
  while (!any(is_info <- startsWith(startup_log, '{"url"'))) {
    if (exit_marker %in% startup_log) {
      stop_server(server)
      stop_hoplite("The server did not start. ", paste(setdiff(startup_log, exit_marker), collapse = "\n"))
    }
    Sys.sleep(0.02)
    startup_log <- c(startup_log, read_new_log_lines(server))
  }
  list2env(jsonlite::parse_json(startup_log[is_info])[c("url", "token")], server)
}

# Return LD_LIBRARY_PATH without R's additions, which would make a non-system Python load the system's libpython.
get_user_library_path <- function() {
  ldpaths <- shQuote(file.path(R.home("etc"), "ldpaths"))
  script <- paste("unset LD_LIBRARY_PATH; .", ldpaths, "; echo \"$LD_LIBRARY_PATH\"")
  added_by_r <- suppressWarnings(system(script, intern = TRUE, ignore.stderr = TRUE))
  split_path <- function(path) unlist(strsplit(path, ":", fixed = TRUE))
  paste(setdiff(split_path(Sys.getenv("LD_LIBRARY_PATH")), split_path(added_by_r)), collapse = ":")
}

stop_server <- function(server) {
  if (server$owner_pid == Sys.getpid() && !is.null(pipes[[server$log]])) {
    # Closing is not enough: processes that R has started since then have inherited the pipe.
    if (!exit_marker %in% readLines(server$log, warn = FALSE)) cat("\n", file = pipes[[server$log]])
    close(pipes[[server$log]])
    rm(list = server$log, envir = pipes)
    unlink(server$log)
  }
}

# Show the server's new output, which reports updates, withdrawals and failures, as messages.
relay_log <- function(server) {
  for (line in setdiff(read_new_log_lines(server), exit_marker)) message(line)
}

read_new_log_lines <- function(server) {
  size <- file.size(server$log)
  if (is.na(size) || size == server$log_offset) {
    return(character())
  }
  bytes <- readBin(server$log, "raw", size)
  end_offset <- max(which(bytes == charToRaw("\n")), server$log_offset)
  text <- rawToChar(bytes[seq_len(end_offset - server$log_offset) + server$log_offset])
  server$log_offset <- end_offset
  strsplit(text, "\n")[[1]]
}
