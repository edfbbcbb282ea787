# JAGS's posteriors for the projects of cases.py, from the raw tables, with each site's state sampled.
# Rscript tests/jags/answers.R FOLDER ANSWERS.csv [CASE]
library(rjags)
given <- commandArgs(TRUE)
read <- function(name) read.csv(file.path(given[1], paste0(name, ".csv")))
cells <- read("cells")
standard <- function(values) (values - mean(values)) / sd(values)
height_at <- function(table, reach = 500) {
  mapply(function(x, y) mean(cells$height[abs(cells$x - x) < reach & abs(cells$y - y) < reach]),
         table$x, table$y)
}

# A source has its sites' heights, data, JAGS text in which @ stands for its name, and the terms
# that its parameters @_a[] are. `scaled` says which of its sites standardise the heights.
source_of <- function(height, data, terms, text, scaled = TRUE) {
  list(height = height, data = data, terms = terms, text = text, scaled = scaled)
}
states <- function(extra = "") sprintf("
  for (i in 1:length(@_h)) { @_z[i] ~ dbern(ilogit(b[1] + b[2] * @_h[i] + b[3] * @_h[i]^2 %s)) }", extra)
normals <- function(count) sprintf("\n for (k in 1:%d) { @_a[k] ~ dnorm(0, 1 / 2.5^2) }", count)

trials <- function(extra = "") with(read("trials"), source_of(
  height_at(read("trials")), list(y = found, day = standard(day)), c("Intercept", "day", "I(day**2)"),
  paste(states(extra), normals(3), "
  for (i in 1:length(@_y)) {
    @_y[i] ~ dbin(@_z[i] * ilogit(@_a[1] + @_a[2] * @_day[i] + @_a[3] * @_day[i]^2), 4)
  }")))

visits <- with(read("visits"), source_of(
  height_at(read("visits"))[match(0:99, site)],
  list(y = found, site = site + 1, wind = standard(wind)), c("Intercept", "wind"),
  paste(states(), normals(2), "
  for (j in 1:length(@_y)) { @_y[j] ~ dbern(@_z[@_site[j]] * ilogit(@_a[1] + @_a[2] * @_wind[j])) }")))

checklists <- function(name, false) with(read(name), source_of(
  height_at(read(name)),
  list(y = found, duration = duration / mean(duration), distance = distance / mean(distance)),
  c("duration", "distance", if (false) "false positive rate"),
  paste(states(), if (false) "\n @_a[3] ~ dunif(0, 0.25) \n @_f <- @_a[3]" else "\n @_f <- 0", "
  for (k in 1:2) { @_a[k] ~ dexp(1) }
  for (i in 1:length(@_y)) {
    @_e[i] <- @_a[1] * @_duration[i] + @_a[2] * @_distance[i]
    @_y[i] ~ dbern(@_z[i] * (1 - 0.5^@_e[i]) + (1 - @_z[i]) * (1 - (1 - @_f)^@_e[i]))
  }")))

perfect <- source_of(height_at(read("perfect")), list(y = read("perfect")$found), NULL, "
  for (i in 1:length(@_y)) { @_y[i] ~ dbin(ilogit(b[1] + b[2] * @_h[i] + b[3] * @_h[i]^2), 3) }")

false_formula <- source_of(
  height_at(read("false_formula")), list(y = read("false_formula")$found),
  c("Intercept", "false positive rate"), paste(states(), normals(1), "
  @_a[2] ~ dunif(0, 0.25)
  for (i in 1:length(@_y)) { @_y[i] ~ dbin(@_z[i] * ilogit(@_a[1]) + (1 - @_z[i]) * @_a[2], 5) }"))

coarse <- source_of(
  height_at(read("coarse"), 1500), list(y = read("coarse")$found), c("Intercept", "occupancy offset"),
  paste(states("+ @_a[2]"), normals(2), "
  for (i in 1:length(@_y)) { @_y[i] ~ dbin(@_z[i] * ilogit(@_a[1]), 4) }"))

sightings <- with(read("sightings_by_cell"), source_of(
  height, list(y = found, road = standard(road), usual = mean(found)), c("Intercept", "road"), "
  @_a[1] ~ dnorm(0, 1 / 10^2)
  @_a[2] ~ dnorm(0, 1 / 2.5^2)
  for (i in 1:length(@_y)) {
    @_psi[i] <- ilogit(b[1] + b[2] * @_h[i] + b[3] * @_h[i]^2)
    @_y[i] ~ dpois(@_usual * -log(1 - @_psi[i]) * exp(@_a[1] + @_a[2] * @_road[i]))
  }", scaled = found > 0))

with_summaries <- local({
  sites <- read("trials")
  lists <- read("lists")
  # The middle of a UTM zone is drawn at 0.9996 of its size.
  near <- sqrt(outer(sites$x, lists$x, "-")^2 + outer(sites$y, lists$y, "-")^2) / 0.9996 <= 1000
  source <- trials("+ b[4] * @_birds[i] + b[5] * @_lists[i]")
  source$data$birds <- standard(log1p(drop(near %*% lists$found)))
  source$data$lists <- standard(log1p(rowSums(near)))
  source$text <- paste(source$text, "
  b[4] ~ dnorm(0, 1 / 2.5^2) T(0, )
  b[5] ~ dnorm(0, 1 / 2.5^2) T(, 0)")
  source
})

cases <- list(
  detection = list(visits = visits, effort = checklists("effort", FALSE), perfect = perfect),
  false_positives = list(
    trials = trials(), false_effort = checklists("false_effort", TRUE), false_formula = false_formula
  ),
  covariate = list(trials = with_summaries),
  presences_and_support = list(trials = trials(), coarse = coarse, sightings = sightings)
)
occupancy <- c("Intercept", "height", "I(height**2)", "log1p(lists_birds)", "log1p(lists_checklists)")

answer <- function(case) {
  sources <- cases[[case]]
  heights <- unlist(lapply(sources, function(source) source$height[source$scaled]))
  text <- "for (k in 1:3) { b[k] ~ dnorm(0, 1 / 2.5^2) }"
  data <- start <- list()
  labels <- data.frame(node = sprintf("b[%d]", 1:5), part = "occupancy", term = occupancy)
  for (name in names(sources)) {
    source <- sources[[name]]
    own <- c(source$data, list(h = (source$height - mean(heights)) / sd(heights)))
    data[paste0(name, "_", names(own))] <- own
    text <- paste(text, gsub("@", name, source$text))
    if (grepl("@_z", source$text)) start[[paste0(name, "_z")]] <- rep(1, length(own$h))
    if (length(source$terms)) {
      nodes <- sprintf("%s_a[%d]", name, seq_along(source$terms))
      labels <- rbind(labels, data.frame(node = nodes, part = name, term = source$terms))
    }
  }
  starts <- lapply(1:2, function(seed) c(start, .RNG.name = "base::Mersenne-Twister", .RNG.seed = seed))
  model <- jags.model(textConnection(paste("model {", text, "}")), data, starts, 2, quiet = TRUE)
  update(model, 500, progress.bar = "none")
  draws <- coda.samples(model, unique(sub("\\[.*", "", labels$node)), 25000, progress.bar = "none")
  pooled <- as.matrix(draws)
  labels <- labels[match(colnames(pooled), labels$node), ]
  data.frame(
    case, part = labels$part, term = labels$term,
    mean = round(colMeans(pooled), 5), sd = round(apply(pooled, 2, sd), 5),
    ess = round(effectiveSize(draws)), r_hat = round(gelman.diag(draws, autoburnin = FALSE)$psrf[, 1], 3)
  )
}
wanted <- if (length(given) > 2) given[3] else names(cases)
write.csv(do.call(rbind, lapply(wanted, answer)), given[2], row.names = FALSE)
