#!/bin/sh
# Stands in for kubectl, and answers from the files that cluster.rs has made.
cd "$SIMULATED_CLUSTER" || exit
echo "$*" >>calls
while [ "$1" = --context ] || [ "$1" = --kubeconfig ]; do shift 2; done
case $1 in
get)
    shift
    answer=get/$(echo "$*" | tr / _)
    [ -e "$answer" ] || { echo "Error from server (NotFound): $*" >&2; exit 1; }
    . "./$answer"
    ;;
exec)
    pod=$4
    shift 8
    . "./exec/$pod"
    ;;
esac
