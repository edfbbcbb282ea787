# The cheapest units that hold the target share of each species. Run it in this folder.
library(prioritizr)

units <- sf::read_sf("units.gpkg")
features <- read.csv("features.csv", encoding = "UTF-8")

p <- problem(units, features$name, cost_column = "cost") |>
  add_min_set_objective() |>
  add_relative_targets(features$prop) |>
  add_binary_decisions()
if (any(units$locked_in)) p <- add_locked_in_constraints(p, "locked_in")
if (any(units$locked_out)) p <- add_locked_out_constraints(p, "locked_out")

sf::write_sf(solve(p), "solution.gpkg")
