# Sourced before `ray start` on every node, so jobs inherit the variables.
# rayjob.yaml repeats the RAY_ settings.
source ~/mcbert/venv/bin/activate
ulimit -n "$(ulimit -Hn)"

export RAY_USAGE_STATS_ENABLED=0
export RAY_USAGE_STATS_REPORT_URL=disabled://

# An unresponsive node is marked dead after four failed health checks. Ray's defaults take a minute.
export RAY_health_check_period_ms=1000
export RAY_health_check_timeout_ms=2000
export RAY_health_check_failure_threshold=4

# `ray job stop` otherwise kills the driver after 3 s, while the resume state is still being saved.
export RAY_JOB_STOP_WAIT_TIME_S=630
