# The Ovenbird's mean occupancy by site, with a field: Rscript field_spoccupancy.R SURVEYS.csv
suppressMessages(library(spOccupancy))
surveys <- read.csv(commandArgs(TRUE)[1])
by_visit <- function(column) tapply(surveys[[column]], surveys[c("site", "visit")], mean)
by_site <- function(column) as.vector(tapply(surveys[[column]], surveys$site, mean))
data <- list(
  y = by_visit("OVEN"), coords = cbind(by_site("x"), by_site("y")),
  occ.covs = data.frame(elevation = by_site("elevation")),
  det.covs = list(day = by_visit("day"), tod = by_visit("tod"))
)
set.seed(1)
fit <- spPGOcc(~ scale(elevation) + I(scale(elevation)^2), ~ scale(day) + scale(tod) + I(scale(day)^2),
               data, n.neighbors = 5, n.batch = 400, batch.length = 25, n.burn = 2000, verbose = FALSE)
writeLines(format(colMeans(fit$psi.samples)))
