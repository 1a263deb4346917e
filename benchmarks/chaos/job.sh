# One worker of a chaos run. It tells the ledger that it lives, and how many lines it has written.
exec 2>/dev/null
written=0
note() {
    echo "$1 $NAME $GPUYARD_JOB_ID $GPUYARD_ATTEMPT $NODE_RANK $GPUYARD_GPU_UUIDS $written" \
        "$GPUYARD_NODE $EDITION ${GPUYARD_GPU_MEMORY_MIB:-0}" >>"$CHAOS_LEDGER"
}

note start
[ "$STUBBORN" = 1 ] && trap '' TERM
if [ "$STRAGGLER" = 1 ]; then
    set -m # into a process group of its own, and orphaned
    (while note alive; do sleep 0.2; done &)
    set +m
fi
first=$((GPUYARD_JOB_ID * 1000000000 + GPUYARD_ATTEMPT * 10000000 + NODE_RANK * 1000000))
for ((step = 0; step < STEPS; step++)); do
    seq $((first + written)) $((first + written + LINES_A_STEP - 1)) || exit
    written=$((written + LINES_A_STEP))
    note alive
    sleep 0.2
    while [[ $SPANS_UPGRADE = 1 && ! -e $CHAOS_LEDGER.upgraded ]]; do note alive; sleep 1; done
done
while ((GPUYARD_ATTEMPT <= OVERRUNS)); do note alive; sleep 0.2; done
((GPUYARD_ATTEMPT <= OVERRUNS + FAILURES && NODE_RANK == 0)) && exit 7
note done
