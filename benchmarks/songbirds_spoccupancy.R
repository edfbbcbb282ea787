# A real songbird with spOccupancy: Rscript songbirds_spoccupancy.R SURVEYS.csv SPECIES ITERATIONS
# spOccupancy cannot estimate smoothing, so mgcv's estimates set its prior, untimed.
suppressMessages({library(spOccupancy); library(mgcv); library(coda)})
arguments <- commandArgs(TRUE)
surveys <- read.csv(arguments[1])
surveys$detected <- as.integer(surveys[[arguments[2]]] > 0)
iterations <- as.integer(arguments[3])
burn_in <- 200

smooths <- c(sprintf("s(%s)", c("elev", "slope", "ppt", "dev", "forest", "road")), "s(longitude, latitude, k = 100)")
gam_fit <- bam(reformulate(smooths, "detected"), binomial, surveys, discrete = TRUE)
precision <- diag(1 / 2.5^2, length(coef(gam_fit)))
for (index in seq_along(gam_fit$smooth)) {
  smooth <- gam_fit$smooth[[index]]
  span <- smooth$first.para:smooth$last.para
  precision[span, span] <- precision[span, span] + gam_fit$sp[index] * smooth$S[[1]]
}
# Whitened columns, so that every coefficient but the intercept has a standard normal prior.
design <- as.data.frame(model.matrix(gam_fit)[, -1] %*% solve(chol(precision[-1, -1])))
names(design) <- paste0("column", seq_along(design))
prior <- list(mean = rep(0, ncol(design) + 1), var = c(2.5^2, rep(1, ncol(design))))

ebird <- which(surveys$source == "ebird")
bbs <- which(surveys$source == "bbs")
data <- list(
  y = lapply(list(ebird, bbs), function(rows) matrix(surveys$detected[rows])),
  occ.covs = design,
  det.covs = list(as.list(surveys[ebird, c("duration", "distance")]), list(day = surveys$day[bbs])),
  sites = list(ebird, bbs)
)
set.seed(1)
timing <- system.time(
  fit <- intPGOcc(reformulate(names(design)), list(~ duration + distance, ~ day + I(day^2)), data,
                  priors = list(beta.normal = prior), n.samples = iterations, n.burn = burn_in, verbose = FALSE)
)
ess <- min(effectiveSize(fit$psi.samples[, sample(nrow(design), 200)]))
draws_per_chain <- burn_in + (iterations - burn_in) * 400 / 2 / ess
cat(sprintf("%.0f s, least ESS %.0f; ESS 400 on two cores would take %.0f s\n",
            timing[["elapsed"]], ess, timing[["elapsed"]] * draws_per_chain / iterations))
