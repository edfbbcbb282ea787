# False positives with JAGS, two chains a core: Rscript small_fit_jags.R FOLDER ITERATIONS
suppressMessages({library(rjags); library(parallel)})
given <- commandArgs(TRUE)
atlas <- read.csv(file.path(given[1], "atlas.csv"))
lists <- read.csv(file.path(given[1], "checklists.csv"))
layers <- c("height", "forest", "rain")
data <- list(
  X = cbind(1, scale(rbind(atlas[layers], lists[layers]))), A = nrow(atlas), L = nrow(lists),
  found = atlas$lark, seen = 1 * (lists$lark > 0),
  effort = sapply(lists[c("duration", "distance")], function(one) one / mean(one))
)
model <- "model {
  for (j in 1:4) { beta[j] ~ dnorm(0, 0.16) }
  for (j in 1:2) { delta[j] ~ dexp(1) }
  alpha ~ dnorm(0, 0.16)
  f ~ dunif(0, 0.25)
  for (i in 1:(A + L)) { z[i] ~ dbern(ilogit(inprod(X[i, ], beta))) }
  for (i in 1:A) { found[i] ~ dbin(z[i] * ilogit(alpha), 4) }
  for (i in 1:L) {
    seen[i] ~ dbern(1 - pow(ifelse(z[A + i], 0.5, 1 - f), inprod(effort[i, ], delta)))
  }
}"
chain <- function(seed) {
  start <- list(z = 1 * c(data$found > 0, data$seen), .RNG.name = "base::Mersenne-Twister",
                .RNG.seed = seed)
  sampler <- jags.model(textConnection(model), data, start, n.adapt = 200, quiet = TRUE)
  coda.samples(sampler, c("beta", "delta", "alpha", "f"), as.integer(given[2]),
               progress.bar = "none")[[1]]
}
draws <- mcmc.list(mclapply(1:4, chain, mc.cores = 2))
cat(min(effectiveSize(draws)), max(gelman.diag(draws, autoburnin = FALSE)$psrf[, 1]), "\n")
