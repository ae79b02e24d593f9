# Usage: mclust.R folder. Each line of cases.txt names a case, its columns, K and mclust's model.
# A K of 0 asks for mclust's own choice of both. Writes the held-out rows' mean log density, the BIC,
# the seconds that the fit took, and the held-out rows' predicted labels.
suppressMessages(library(mclust))
folder <- commandArgs(TRUE)[1]
cases <- read.table(file.path(folder, "cases.txt"), col.names = c("name", "d", "k", "model"))
read_rows <- function(name, d) {
  path <- file.path(folder, name)
  matrix(readBin(path, "double", file.size(path) / 8), ncol = d, byrow = TRUE)
}
for (i in seq_len(nrow(cases))) {
  case <- cases[i, ]
  set.seed(0)
  train <- read_rows(paste0(case$name, ".train"), case$d)
  test <- read_rows(paste0(case$name, ".test"), case$d)
  seconds <- system.time(fit <- tryCatch(
    Mclust(train, G = if (case$k) case$k, modelNames = if (case$k) case$model, verbose = FALSE),
    error = function(e) NULL
  ))[["elapsed"]]
  if (is.null(fit)) next
  logs <- dens(data = test, modelName = fit$modelName, parameters = fit$parameters, logarithm = TRUE)
  labels <- predict(fit, test)$classification
  writeBin(as.double(c(mean(logs), -fit$bic, seconds, labels)), file.path(folder, paste0(case$name, ".result")))
}
