# The crossbill's dynamic model with JAGS, one chain a core: Rscript dynamic_jags.R SURVEYS.csv ITERATIONS
# It prints the seconds of setup and burn-in, those of sampling, and the least ESS.
suppressMessages({library(rjags); library(parallel)})
args <- commandArgs(TRUE)
iterations <- as.integer(args[2])
surveys <- read.csv(args[1])
sites <- surveys[!duplicated(surveys$site), ]
visits <- surveys[!is.na(surveys$detected) & !is.na(surveys$date), ]
data <- list(
  X = cbind(1, scale(sites$elevation), scale(sites$elevation)^2, scale(sites$forest)),
  W = cbind(1, scale(visits$date), scale(visits$forest)), y = visits$detected,
  site = match(visits$site, sites$site), year = visits$year - min(visits$year) + 1)
data$year_count <- max(data$year)
model <- "model {
  for (j in 1:4) { psi[j] ~ dnorm(0, 0.16); col[j] ~ dnorm(0, 0.16); ext[j] ~ dnorm(0, 0.16) }
  for (j in 1:3) { alpha[j] ~ dnorm(0, 0.16) }
  for (k in 1:3) { sd[k] ~ dlnorm(log(0.5), 1)
    for (t in 1:year_count) { effect[t, k] ~ dnorm(0, pow(sd[k], -2)) } }
  for (i in 1:length(X[, 1])) {
    z[i, 1] ~ dbern(ilogit(inprod(X[i, ], psi)))
    for (t in 2:year_count) {
      z[i, t] ~ dbern(ifelse(z[i, t - 1], 1 - ilogit(inprod(X[i, ], ext) + effect[t - 1, 2]),
                             ilogit(inprod(X[i, ], col) + effect[t - 1, 1])))
    }
  }
  for (v in 1:length(y)) {
    y[v] ~ dbern(z[site[v], year[v]] * ilogit(inprod(W[v, ], alpha) + effect[year[v], 3]))
  }
}"
run_chain <- function(seed) {
  start <- list(z = matrix(1, nrow(sites), data$year_count), .RNG.name = "base::Mersenne-Twister",
                .RNG.seed = seed)
  setup <- system.time(sampler <- jags.model(textConnection(model), data, start,
                                             n.adapt = iterations %/% 4, quiet = TRUE))
  sampling <- system.time(draws <- coda.samples(
    sampler, c("psi", "col", "ext", "alpha", "sd"), iterations, progress.bar = "none"))
  list(draws = draws[[1]], seconds = c(setup[["elapsed"]], sampling[["elapsed"]]))
}
chains <- mclapply(1:2, run_chain, mc.cores = 2)
cat(chains[[1]]$seconds, min(effectiveSize(mcmc.list(lapply(chains, `[[`, "draws")))), "\n")
