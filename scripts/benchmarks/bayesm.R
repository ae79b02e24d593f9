# Usage: Rscript bayesm.R rows.bin N K sweeps seed [trace.bin log_likelihood|parameters]
# Prints the seconds that one chain of rnmixGibbs took.
arguments <- commandArgs(TRUE)
numbers <- as.integer(arguments[2:5])
x <- matrix(readBin(arguments[1], "double", file.size(arguments[1]) / 8), nrow = numbers[1])
traced <- length(arguments) > 5
set.seed(numbers[4])
mcmc <- list(R = numbers[3], keep = if (traced) 1 else numbers[3], nprint = 0)
suppressMessages(library(bayesm))
seconds <- system.time(capture.output(
  draws <- rnmixGibbs(Data = list(y = x), Prior = list(ncomp = numbers[2]), Mcmc = mcmc)$nmix
))[["elapsed"]]
if (traced) {
  log_likelihood <- function(s) {
    density <- 0
    for (k in seq_len(numbers[2])) {
      part <- draws$compdraw[[s]][[k]]
      z <- sweep(x, 2, part$mu) %*% part$rooti
      density <- density + draws$probdraw[s, k] * prod(diag(part$rooti)) * exp(-rowSums(z^2) / 2)
    }
    sum(log(density)) - length(x) / 2 * log(2 * pi)
  }
  parameters <- function(s) {
    sapply(seq_len(numbers[2]), function(k) {
      part <- draws$compdraw[[s]][[k]]
      c(draws$probdraw[s, k], part$mu, sqrt(diag(solve(tcrossprod(part$rooti)))))
    })
  }
  writeBin(as.vector(sapply(seq_len(numbers[3]), get(arguments[7]))), arguments[6])
}
cat(seconds, "\n")
