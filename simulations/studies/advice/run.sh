#!/usr/bin/env bash
# Runs sweeps of docs/choosing.md into sweeps/, and copies their tables to results/. It resumes.
# Its arguments are the sweeps' files, by default all of them.
# Set FASHION_MNIST to the folder of that data set's IDX files, or Keras downloads them.
set -euo pipefail
study=$(dirname "$0")
(($#)) || set -- "$study"/*.toml
mkdir -p "$study/results"

for file in "$@"; do
  name=$(basename "$file" .toml)
  options=()
  if [[ ${FASHION_MNIST:-} ]] && grep -q '"fashion_mnist"' "$file"; then
    options=(--set "data.path=$FASHION_MNIST")
  fi
  fedopt sweep "$file" "${options[@]}" --out "sweeps/$name"
  for table in leaderboard trials; do
    cp "sweeps/$name/$table.csv" "$study/results/$name-$table.csv"
  done
done
