# Hubbard Brook's Ovenbird with spOccupancy: Rscript small_fit.R FOLDER ITERATIONS
suppressMessages({library(spOccupancy); library(coda)})
given <- commandArgs(TRUE)
tables <- lapply(file.path(given[1], c("hbef2015.csv", "neon2015.csv")), read.csv)
by_visit <- function(table, column) tapply(table[[column]], table[c("site", "visit")], mean)
standard <- function(values) (values - mean(values, na.rm = TRUE)) / sd(values, na.rm = TRUE)
heights <- lapply(tables, function(table) tapply(table$elevation, table$site, mean))
counts <- lengths(heights)
data <- list(
  y = lapply(tables, by_visit, "OVEN"),
  occ.covs = data.frame(elevation = standard(unlist(heights))),
  det.covs = lapply(tables, function(table) {
    list(day = standard(by_visit(table, "day")), tod = standard(by_visit(table, "tod")))
  }),
  sites = list(seq_len(counts[1]), counts[1] + seq_len(counts[2]))
)
set.seed(1)
detection <- ~ day + tod + I(day^2)
fit <- intPGOcc(~ elevation + I(elevation^2), list(detection, detection), data, n.chains = 4,
                n.samples = 200 + as.integer(given[2]), n.burn = 200, verbose = FALSE)
cat(min(unlist(fit$ESS)), max(unlist(fit$rhat)), "\n")
