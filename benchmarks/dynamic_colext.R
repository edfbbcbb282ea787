# unmarked's maximum-likelihood fit of the crossbill: Rscript dynamic_colext.R SURVEYS.csv OUTPUT.csv
suppressMessages(library(unmarked))
args <- commandArgs(TRUE)
surveys <- read.csv(args[1])
surveys <- surveys[order(surveys$site, surveys$year, surveys$visit), ]
surveys$detected[is.na(surveys$date)] <- NA
sites <- surveys[!duplicated(surveys$site), ]
years <- sort(unique(surveys$year))
to_matrix <- function(values) matrix(values, nrow(sites), byrow = TRUE)
frame <- unmarkedMultFrame(
  to_matrix(surveys$detected), numPrimary = length(years),
  siteCovs = data.frame(e = (sites$elevation - 1200) / 600, f = (sites$forest - 35) / 30),
  yearlySiteCovs = list(year = to_matrix(rep(as.character(years), nrow(sites)))),
  obsCovs = list(d = to_matrix((surveys$date - 54) / 22)))
fit <- colext(~ e + I(e^2) + f, ~ e + I(e^2) + f, ~ e + f, ~ year + d + I(d^2) + f, frame,
              control = list(maxit = 1000, reltol = 1e-12))
write.csv(data.frame(name = names(coef(fit)), mle = coef(fit), se = SE(fit)), args[2], row.names = FALSE)
