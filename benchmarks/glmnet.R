# glmnet's counterpart of worker.py: Rscript glmnet.R FOLDER LOSS PENALTY
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
in_folder <- function(name) file.path(arguments[1], name)
read <- function(name) readBin(in_folder(name), "double", file.size(in_folder(name)) / 8)
y <- read("y")
X <- matrix(read("X"), nrow = length(y), byrow = TRUE)
grid <- read("lams")
fold <- read("fold")
family <- c(squared = "gaussian", logistic = "binomial", softmax = "multinomial")[[arguments[2]]]
alpha <- as.numeric(arguments[3] == "l1")
glmnet.control(fdev = 0, devmax = 1, maxit = 1e8) # never end the path early

fit <- function(X, y, lams, tol) {
  # glmnet scales y to unit variance, which changes what λ means for ridge.
  if (family == "gaussian" && alpha == 0) lams <- lams * sqrt(mean((y - mean(y))^2))
  glmnet(X, y, family, alpha = alpha, lambda = lams, standardize = FALSE,
         control = list(thresh = tol))
}

fit_fold <- function(k, lams, tol) {
  if (k < 0) return(fit(X, y, lams, tol))
  test <- fold == k
  model <- fit(X[!test, ], y[!test], lams, tol)
  z <- X[test, ] %*% as.matrix(model$beta) + rep(model$a0, each = sum(test))
  colMeans(if (family == "gaussian") (z - y[test])^2 / 2 else log1p(exp(z)) - y[test] * z)
  model
}

as_path <- function(model) {
  betas <- if (is.list(model$beta)) model$beta else list(model$beta)
  intercepts <- matrix(model$a0, nrow = length(betas))
  outputs <- lapply(seq_along(betas), function(k) c(rbind(as.matrix(betas[[k]]), intercepts[k, ])))
  c(do.call(rbind, outputs))
}

folds <- if (max(fold) > 0) -1:max(fold) else -1
cores <- min(length(folds), parallel::detectCores())
requests <- file("stdin", "r")
cat(format(packageVersion("glmnet")), "\n")
while (length(request <- scan(requests, nlines = 1, quiet = TRUE))) {
  start <- Sys.time()
  models <- parallel::mclapply(folds, fit_fold, grid[1:request[2]], request[1], mc.cores = cores)
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  writeBin(unlist(lapply(models, as_path)), in_folder("paths"))
  cat(seconds, 0, "\n")
}
