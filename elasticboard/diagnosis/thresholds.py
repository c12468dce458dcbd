"""The numbers that decide when a fact becomes a finding. Times are in seconds."""

# Waits
WARN_AFTER = 2.0  # of waiting for a rank, and at least two steps' worth
WARN_AFTER_AT_START = 6.0  # ranks do not start in step
WARN_AFTER_EXPECTED = 600.0  # even a compilation or a save is worth a look by then
TRANSPORT_AFTER = 5.0  # a large collective takes time
POLLING_AFTER = 5.0  # what every rank polls for must come from outside the job, and may take a moment
EXIT_BLOCKED_AFTER = 2.5  # after the script or its exception; a thread may need a moment to finish
PARTLY_WAITING_AFTER = 10.0  # for ranks that wait while the others are seen to go on
NO_PROGRESS_AFTER = 30.0  # where nothing says that any rank waits for another
LIVELOCK_AFTER = 20.0  # of collectives without a step
LIVELOCK_TIMES_USUAL = 5  # and so many times the longest gap between two steps before
ROUTINE_TIMES_LONGEST = 2  # a wait is routine until it lasts so many times as long as a harmless one like it
ROUTINE_AT_LEAST = 6.0
ROUTINE_LINES_APART = 5  # places in one function that are this close count as the same work

# When evidence is complete
CONFIRMED_AFTER = 1.6  # of unchanged counters; by then a rank has been looked at twice
SNAPSHOT_LAG = 0.5  # between the moments at which two ranks are found to stand still
CLOCK_MARGIN = 3.0  # between two nodes' records before their order counts; the log corrects skews from 2 s
EVIDENCE_DUE = 8.0  # by then every live rank that stands still has been asked twice
LATE_MEMBERS = 3.0  # for the rest of a group, whose calls may decide who is at fault
LATE_INIT_CALLS = 6.0  # for the other ranks' init_process_group, which tell one mistake from everyone's
FAILURES_DUE = 5.0  # after a failure, by which every live node has written its evidence
SILENT_NODE = 2.5  # by which a node's pulse lags the job's newest before that is worth saying
DETACHED_AFTER = 60.0  # for which a host's last stacks still count beside the other hosts' new ones
RENDEZVOUS_AFTER = 5.0  # nodes never start in the same instant

# What a rank does
BUSY_CPU = 0.2  # cores; a thread that uses less is asleep
SPINNING_CPU = 0.5  # cores; a thread in torch.distributed that uses more is working, unless it is on a GPU
GIL_HELD_AFTER = 1.0  # without a sign of the probe's thread
MOVING_WITHIN = 1.0  # a rank whose counters have moved so recently is making progress
SAVE_AT_REST = 5.0  # without I/O or a change of stack before a save no longer explains a wait
SAVE_SERIES_GAP = 2.0  # between two calls that are parts of one checkpoint
SAVE_SERIES_MOST = 120.0  # for which one save or load after another explains a wait
LOAD_RETRIES = 3  # loads of one file at one step; more are polling

# Queues
EAGER_COLLECTIVES = 64  # that a root may finish ahead of a member, out of NCCL's buffers
PEERS_WENT_ON = 3  # past the very transfers at which a rank has stopped; fewer may have other programs
TIMEOUT_SHARE = 0.7  # of its time-out; an abort that comes sooner has another reason
USUAL_PRECEDENT = 8  # calls in a row that were made before in the same order, for a sequence to be usual
PRECEDENT_RATIO = 4  # a call with so many times less precedent than the other side's has left that sequence
LONGEST_CYCLE_TESTED = 16  # ranks; in a longer cycle no single rank is looked for

# Health
FAULT_SURVIVED_AFTER = 10.0  # of progress after a fault; a host runs ahead of a dead GPU for less
NOTICE_LAG = 3.0  # from trouble with a port or the host to its notice
NOTICE_LINGERS = 10.0  # for which a notice may stay open after the workers that caused it have gone
GROWTH_DUE = 2.5  # after the first word of growing memory, by which the other nodes have found theirs
CPU_PRESSURE_GAP = 0.3  # between the shares of time in which a straggler's node and the usual one lack a CPU
GPU_MEMORY_TAKEN = 0.1  # the share of a GPU's memory in other hands from which they are the first suspects

# Profiles
PROFILE_PAUSE_LINGERS = (
    3.0  # after a pause for the profiler, until every rank's pulse shows that it has ended
)
PROFILE_LINGERS = 30.0  # after a profile, until the measures of speed no longer include it
PROFILE_LINGERS_STEPS = 20  # and at least so many steps

# Performance
HARDLY_WAITS = 0.2  # the share of its time that a straggler waits at most
PLACE_LOGGED_BELOW = 0.3  # the monitor logs where a rank is busy only below this share, a little above that
SAMPLING_ERROR = 2.2  # over the root of the number of samples: a gap between two shares that is no accident
GPU_SHARE_GAP = 0.3  # between two ranks' shares of time in collectives, by the GPU's own clock
HOST_BUSY = 0.4  # the share of its time in calls that cannot wait for the GPU, for a host to be the cause
STRAGGLER_COVERAGE = 0.9  # of the ranks must be either slow or waiting
NOTICEABLE = 0.03  # a step; less is the scheduler's doing
PROVEN_GROWTH = 0.04  # of a step, that a busy machine cannot explain; the step itself has grown by 7% or more
SHARES_GROWTH = 0.5  # of the slowest rank's growth, for another rank to count as slow too
SHARES_LUMPS = 0.15  # the same where only some steps are slow, and chance deals them out unevenly
LUMPY = 1.4  # times the mean growth that the slow steps have, for the others to count as not slow
SLOWDOWN_SETTLED = 15.0  # after a slow-down's start, all the steps behind a rank's shares are slow ones
SAME_STEP_TIME = 0.01  # by which two ranks' step times may differ, for their shares to compare as they are
LOST_SHARE = 0.06  # of a step, surely lost, where there is no quicker past to compare with
LOST_SECONDS = 0.004  # and a step; rank 0 of many a healthy job takes a few milliseconds for a progress bar
INPUT_BOUND = 0.25  # of a step in a DataLoader on all ranks, from which that is a warning
LARGER_INPUTS = 1.05  # times the other ranks' batches, for a slow rank's to be worth a word
MANY_RANKS = 16  # from which on rare pauses of each rank add up to a steady loss
UNSYNCED_STEPS = 20
UNSYNCED_FOR = 1.5
SKIPPED_STEPS = 25  # in a row; GradScaler halves its scale at each, and 16 take the first scale down to 1
MEMORY_GROWTH = 1.1  # of resident memory, before a trend is worth a suspicion

# Silent faults
COMPARISONS_TO_CONFIRM = 2  # in a row in which ranks differ
WEIGHTS_APART = 1e-6  # between two fingerprints; float32 weights that differ in their last bits stay below it
LOCAL_SGD_STEPS = (
    128  # without a gradient sync, by which most kinds of local SGD have averaged the weights once
)
LOCAL_SGD_FOR = 4.0
SAME_BATCHES = 3  # comparisons in a row
SAME_BATCHES_FOR = 4.5  # a short stretch may be meant, such as a warm-up on one batch
SPOILED_STEPS = 3  # with weights that are not finite; a script that rolls back has done so by then
STILL_STEPS = 8  # that change no weight, for a known reason
STILL_STEPS_OF_WARM_UP = 128  # the same, with a learning rate that has been 0 from the start
STILL_FOR = 5.0
LOSS_LEVEL_STEPS = 8  # before a save; fewer do not show how noisy the loss is
LOSS_JUMP_SHARE = 0.2  # of the loss before the save
LOSS_JUMP_SPREADS = 6  # times its median deviation, which is four standard deviations
