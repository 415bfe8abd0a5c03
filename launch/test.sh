#!/usr/bin/env bash
# Makes the environment and runs the tests. Arguments go to pytest.
#
#   launch/test.sh                # all but the slow tests
#   launch/test.sh -m ''          # everything, which downloads two small models
#   launch/test.sh -m gpu         # only those that need a GPU
set -euo pipefail

cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
# shellcheck source=launch/env.sh
source launch/env.sh dev

export OMP_NUM_THREADS=1
exec python -m pytest --quiet --numprocesses 2 -m 'not slow' "$@"
