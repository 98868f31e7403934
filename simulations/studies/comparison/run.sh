#!/usr/bin/env bash
# Runs the six sweeps of docs/choosing.md into sweeps/, and copies their tables and plots.
# It resumes. Its argument, if any, is the folder of Fashion-MNIST's IDX files.
set -euo pipefail
fashion=${1:+$(realpath "$1")}
cd "$(dirname "$0")/../../.."
study=simulations/studies/comparison

for file in "$study"/*.toml; do
  name=$(basename "$file" .toml)
  options=()
  [[ $name == fashion* && $fashion ]] && options=(--set "data.path=$fashion")
  fedopt sweep "$file" "${options[@]}" --out "sweeps/$name"
  fedopt report "sweeps/$name"
  for table in leaderboard trials; do
    cp "sweeps/$name/$table.csv" "$study/results/$name-$table.csv"
  done
done

cp sweeps/fashion_mnist-server/report-sensitivity.png docs/choosing/fashion_mnist-server.png
cp sweeps/shakespeare-server/report-curves.png docs/choosing/shakespeare-server.png
cp sweeps/shakespeare-client/report-sensitivity.png docs/choosing/shakespeare-client.png
