#!/usr/bin/env bash
# A CI step that stops a release unless the export is robust enough at the epsilon that you give.
#
#   examples/release_gate.sh saved_models/demo fashion-mnist-sample 60% --epsilon 0.1 [other options of swat-tf evaluate]
#
# It leaves result.json and report.html in $ARTIFACTS (by default, ./robustness), also when the gate fails.
set -u

usage="Usage: release_gate.sh MODEL DATA THRESHOLD --epsilon EPSILON [OPTIONS]"
model=${1:?$usage} data=${2:?$usage} threshold=${3:?$usage}
shift 3
artifacts=${ARTIFACTS:-robustness}

# An earlier run's files must not stand in for a run that ends in an error.
rm -f "$artifacts/result.json" "$artifacts/report.html"

swat-tf evaluate "$model" --data "$data" --fail-under "$threshold" \
  --output "$artifacts/result.json" --report "$artifacts/report.html" "$@"
status=$?

case $status in
  0) echo "The model may be released." ;;
  3) echo "The model may not be released. See $artifacts/report.html." ;;
  *) echo "The evaluation did not run to its end, so nothing is known about the model." ;;
esac
exit $status
