# mgcv's held-out predictions for songbirds.py:
# Rscript songbirds_mgcv.R RECORDS.csv PREDICTED.txt {baseline,extended}
suppressMessages(library(mgcv))
arguments <- commandArgs(TRUE)
records <- transform(read.csv(arguments[1]), route = factor(route), bbs = 1 - ebird)
model <- observed ~ s(elev) + s(slope) + s(ppt) + s(dev) + s(forest) + s(road) + s(x, y, k = 100) +
  log_duration + log_distance + stationary
model <- update(model, switch(arguments[3],
  baseline = ~ . + ebird + bbs_day + I(bbs_day^2),
  extended = ~ . + survey + s(day, by = survey, k = 5) + s(time, by = survey, k = 5) +
    s(route, by = bbs, bs = "re")
))
records$survey <- factor(records$ebird)
predicted <- numeric(nrow(records))
for (fold in unique(records$fold)) {
  is_held_out <- records$fold == fold
  fit <- bam(model, binomial, records[!is_held_out, ],
    discrete = TRUE, select = TRUE, drop.unused.levels = FALSE
  )
  predicted[is_held_out] <- predict(fit, records[is_held_out, ], type = "response", discrete = FALSE)
}
write(predicted, arguments[2], ncolumns = 1)
