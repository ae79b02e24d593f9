# Usage: mclust.R folder. Each line of cases.txt names a case, its columns, K and mclust's model.
# Writes, for the held-out rows of each, their mean log density and then their predicted labels.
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
  fit <- tryCatch(
    Mclust(train, G = case$k, modelNames = case$model, verbose = FALSE),
    error = function(e) NULL
  )
  if (is.null(fit)) next
  logs <- dens(data = test, modelName = fit$modelName, parameters = fit$parameters, logarithm = TRUE)
  labels <- predict(fit, test)$classification
  writeBin(as.double(c(mean(logs), labels)), file.path(folder, paste0(case$name, ".result")))
}
