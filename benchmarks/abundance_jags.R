# The mallard's N-mixture model with JAGS, one chain a core: Rscript abundance_jags.R COUNTS.csv ITERATIONS
# It prints the seconds of setup and burn-in, those of sampling, and the least ESS.
suppressMessages({library(rjags); library(parallel)})
args <- commandArgs(TRUE)
iterations <- as.integer(args[2])
visits <- na.omit(read.csv(args[1]))
sites <- visits[!duplicated(visits$site), ]
data <- list(
  X = cbind(1, sites$length, sites$elev, sites$forest),
  W = cbind(1, visits$ivel, visits$date, visits$date^2), y = visits$count,
  site = match(visits$site, sites$site))
model <- "model {
  for (j in 1:4) { beta[j] ~ dnorm(0, 0.16); alpha[j] ~ dnorm(0, 0.16) }
  log_dispersion ~ dnorm(0, 0.16)
  size <- exp(log_dispersion)
  for (i in 1:length(X[, 1])) { N[i] ~ dnegbin(size / (size + exp(inprod(X[i, ], beta))), size) }
  for (v in 1:length(y)) { y[v] ~ dbin(ilogit(inprod(W[v, ], alpha)), N[site[v]]) }
}"
run_chain <- function(seed) {
  start <- list(N = as.vector(tapply(data$y, data$site, max)), .RNG.name = "base::Mersenne-Twister",
                .RNG.seed = seed)
  setup <- system.time(sampler <- jags.model(textConnection(model), data, start, n.adapt = 1000,
                                             quiet = TRUE))
  sampling <- system.time(draws <- coda.samples(
    sampler, c("beta", "alpha", "log_dispersion"), iterations, progress.bar = "none"))
  list(draws = draws[[1]], seconds = c(setup[["elapsed"]], sampling[["elapsed"]]))
}
chains <- mclapply(1:2, run_chain, mc.cores = 2)
cat(chains[[1]]$seconds, min(effectiveSize(mcmc.list(lapply(chains, `[[`, "draws")))), "\n")
