#!/bin/sh
# Usage: demo-bundle.sh BUNDLE RUN
# Fill two folders with the demo's COLD model, unless they hold it already or MOUNTED names a bundle of the user's.
set -eu

if [ -n "${MOUNTED:-}" ] || [ -f "$1/manifest.json" ]; then
    echo "A bundle is in place, so the demo is not built"
    exit
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
coldrank demo --no-load-test -o "$work/demo"

# A mount point cannot be replaced by a rename, so the manifest comes last and marks the copy as whole.
mv "$work/demo/cold/manifest.json" "$work/manifest.json"
cp -R "$work/demo/cold-run/." "$2"
cp -R "$work/demo/cold/." "$1"
cp "$work/manifest.json" "$1/manifest.json"
