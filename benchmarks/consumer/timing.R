# Usage: timing.R NAME FILE... Prints the milliseconds to start, to classify one file, and to classify all files.
arguments <- commandArgs(TRUE)
measure_ms <- function(expression) {
  start_time <- Sys.time()
  force(expression)
  1000 * as.numeric(Sys.time() - start_time, units = "secs")
}
start_ms <- measure_ms(model <- hoplite::hoplite_start(arguments[1]))
single_ms <- median(replicate(501, measure_ms(predict(model, arguments[2]))))
batch_ms <- median(replicate(21, measure_ms(predict(model, arguments[-1]))))
cat(start_ms, single_ms, batch_ms)
