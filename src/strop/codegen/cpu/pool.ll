; The thread pool, and the loop that runs a model's stages on it. It needs only libc.
;
; Each thread has a slot: one word holding a range of work items. For each stage, the caller deals the
; items evenly into the slots. A thread takes items from the front of its own slot, then from the back of
; the others. The stage ends when all its items are done, not when all threads have arrived, so a thread
; that is asleep or has lost its core delays nobody unless it holds an item.
;
; A thread reads the stage only after it has claimed items. The caller cannot move on before those are
; done, so what it reads is always the stage that the items belong to.

target triple = "$triple"

; A stage: its function, its number of items, and the range of its arguments in the program's table.
%Stage = type { ptr, i64, i64, i64 }
; An argument: a region's number and a byte offset into it.
%Argument = type { i64, i64 }
; A program: its stages, their number, and the table of arguments.
%Program = type { ptr, i64, ptr }
; Fields that different threads write are 128 bytes apart.
%Slot = type { i64, [15 x i64], ptr, i64, i64, [13 x i64] } ; range, -, pool, number, pthread
%Pool = type {
  i64, ptr, i64, ptr, [12 x i64], ; 0 threads, 1 private scratch, 2 its bytes a thread, 3 arguments
  ptr, [15 x i64],                ; 5 the stage's function
  i64, [15 x i64],                ; 7 items done
  i64, i64, i64, [13 x i64],      ; 9 running, 10 sleepers, 11 closing
  [16 x i64], [16 x i64],         ; 13 mutex, 14 condition
  [0 x %Slot]                     ; 15
}

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_destroy(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
$declare_pause

define internal i64 @nanoseconds() nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $clock, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

; Spin until the word equals %value or, if %differ, until it does not. Gives up after about 20 microseconds,
; and then offers the core to any thread that is waiting for one.
;
; The clock sets that bound, because a pause takes up to 140 cycles on x86 and next to none on Arm. It is read only
; after each round of 256 spins, so most waits never read it.
define internal i1 @await(ptr %word, i64 %value, i1 %differ) nounwind {
entry:
  br label %round
round:
  %deadline = phi i64 [0, %entry], [%deadline.next, %check]
  br label %look
look:
  %spins = phi i64 [0, %round], [%spins.next, %wait]
  %seen = load atomic i64, ptr %word acquire, align 8
  %differs = icmp ne i64 %seen, %value
  %ready = icmp eq i1 %differs, %differ
  br i1 %ready, label %success, label %wait
wait:
  $pause
  %spins.next = add i64 %spins, 1
  %more = icmp ult i64 %spins.next, 256
  br i1 %more, label %look, label %check
check:
  %now = call i64 @nanoseconds()
  %is.first = icmp eq i64 %deadline, 0
  %later = add i64 %now, 20000
  %deadline.next = select i1 %is.first, i64 %later, i64 %deadline
  %patient = icmp slt i64 %now, %deadline.next
  br i1 %patient, label %round, label %failure
success:
  ret i1 true
failure:
  call i32 @sched_yield()
  ret i1 false
}

; Run items until every slot is empty. A slot holds (end << 32 | first), or 0 when it is empty.
define internal void @work(ptr %pool, i64 %me) nounwind {
entry:
  %threads = load i64, ptr %pool
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %scratch = load ptr, ptr %scratch.at
  %stride.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %stride = load i64, ptr %stride.at
  %private.offset = mul i64 %stride, %me
  %private = getelementptr i8, ptr %scratch, i64 %private.offset
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %arguments = load ptr, ptr %arguments.at
  %function.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  br label %look
look:
  %owner = phi i64 [%me, %entry], [%owner, %claim], [%owner, %run], [%owner.next, %move.on]
  %finished = phi i64 [0, %entry], [%finished, %claim], [%finished.next, %run], [%finished, %move.on]
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 15, i64 %owner
  %range = load atomic i64, ptr %slot monotonic, align 8
  %empty = icmp eq i64 %range, 0
  br i1 %empty, label %move.on, label %claim
claim:
  ; Taking a third of what is left needs few claims, and leaves small pieces to even out the end.
  %first = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %left = sub i64 %end, %first
  %left.up = add i64 %left, 2
  %count = udiv i64 %left.up, 3
  %mine = icmp eq i64 %owner, %me
  %back = sub i64 %end, %count
  %from = select i1 %mine, i64 %first, i64 %back
  %count.high = shl i64 %count, 32
  %front.taken = add i64 %range, %count
  %back.taken = sub i64 %range, %count.high
  %rest = select i1 %mine, i64 %front.taken, i64 %back.taken
  %last = icmp eq i64 %count, %left
  %range.next = select i1 %last, i64 0, i64 %rest
  %exchange = cmpxchg ptr %slot, i64 %range, i64 %range.next acquire monotonic
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %function = load ptr, ptr %function.at
  %to = add i64 %from, %count
  call void %function(ptr %arguments, ptr %private, i64 %from, i64 %to)
  %finished.next = add i64 %finished, %count
  br label %look
move.on:
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %threads
  %owner.next = select i1 %wraps, i64 0, i64 %following
  %round = icmp eq i64 %owner.next, %me
  br i1 %round, label %report, label %look
report:
  atomicrmw add ptr %done.at, i64 %finished release
  ret void
}

define internal ptr @worker(ptr %slot) nounwind {
entry:
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %pool = load ptr, ptr %pool.at
  %me.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %me = load i64, ptr %me.at
  %running.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 11
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 13
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 14
  br label %sleep
busy:
  call void @work(ptr %pool, i64 %me)
  br label %wanted
wanted:
  %ready = call i1 @await(ptr %slot, i64 0, i1 true)
  br i1 %ready, label %busy, label %waited
waited:
  %since = call i64 @nanoseconds()
  br label %idle
idle:
  %dealt = call i1 @await(ptr %slot, i64 0, i1 true)
  br i1 %dealt, label %busy, label %check
check:
  ; Half a millisecond bridges back-to-back runs, for which waking up would cost too much.
  %now = call i64 @nanoseconds()
  %elapsed = sub i64 %now, %since
  %tired = icmp sgt i64 %elapsed, 500000
  br i1 %tired, label %sleep, label %idle
sleep:
  call i32 @pthread_mutex_lock(ptr %mutex)
  atomicrmw add ptr %sleepers.at, i64 1 seq_cst
  br label %listen
listen:
  %running = load atomic i64, ptr %running.at seq_cst, align 8
  %closing = load i64, ptr %closing.at
  %either = or i64 %running, %closing
  %called = icmp ne i64 %either, 0
  br i1 %called, label %awake, label %doze
doze:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %listen
awake:
  atomicrmw sub ptr %sleepers.at, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  %leave = icmp ne i64 %closing, 0
  br i1 %leave, label %exit, label %wanted
exit:
  ret ptr null
}

define internal void @wake(ptr %pool, i64 %closing) nounwind {
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 11
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 13
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 14
  call i32 @pthread_mutex_lock(ptr %mutex)
  store i64 %closing, ptr %closing.at
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  ret void
}

define internal void @share(ptr %pool, ptr %function, i64 %items) nounwind {
entry:
  %threads = load i64, ptr %pool
  %function.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %running.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  store ptr %function, ptr %function.at
  store atomic i64 0, ptr %done.at monotonic, align 8
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %started = icmp ne i64 %running, 0
  br i1 %started, label %deal, label %start
start:
  store atomic i64 1, ptr %running.at seq_cst, align 8
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %rouse, label %deal
rouse:
  call void @wake(ptr %pool, i64 0)
  br label %deal
deal:
  %owner = phi i64 [0, %entry], [0, %start], [0, %rouse], [%owner.next, %deal]
  %first = phi i64 [0, %entry], [0, %start], [0, %rouse], [%end, %deal]
  %owner.next = add i64 %owner, 1
  %scaled = mul i64 %items, %owner.next
  %end = udiv i64 %scaled, %threads
  %end.high = shl i64 %end, 32
  %packed = or i64 %end.high, %first
  %none = icmp eq i64 %first, %end
  %range = select i1 %none, i64 0, i64 %packed
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 15, i64 %owner
  store atomic i64 %range, ptr %slot release, align 8
  %more = icmp ult i64 %owner.next, %threads
  br i1 %more, label %deal, label %join
join:
  call void @work(ptr %pool, i64 0)
  br label %wait
wait:
  %complete = call i1 @await(ptr %done.at, i64 %items, i1 false)
  br i1 %complete, label %exit, label %wait
exit:
  ret void
}

; Run a program. If %clock is not null, it receives the time before each stage and after the last.
define void @strop_run(ptr %pool, ptr %program, ptr %regions, ptr %clock) nounwind {
entry:
  %threads = load i64, ptr %pool
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %scratch = load ptr, ptr %scratch.at
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %arguments = load ptr, ptr %arguments.at
  %stages = load ptr, ptr %program
  %count.at = getelementptr %Program, ptr %program, i64 0, i32 1
  %count = load i64, ptr %count.at
  %table.at = getelementptr %Program, ptr %program, i64 0, i32 2
  %table = load ptr, ptr %table.at
  %timed = icmp ne ptr %clock, null
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %alone], [%number.next, %together]
  br i1 %timed, label %stamp, label %test
stamp:
  %now = call i64 @nanoseconds()
  %stamp.at = getelementptr i64, ptr %clock, i64 %number
  store i64 %now, ptr %stamp.at
  br label %test
test:
  %more = icmp ult i64 %number, %count
  br i1 %more, label %fetch, label %exit
fetch:
  %number.next = add i64 %number, 1
  %stage.at = getelementptr %Stage, ptr %stages, i64 %number
  %stage = load %Stage, ptr %stage.at
  %function = extractvalue %Stage %stage, 0
  %items = extractvalue %Stage %stage, 1
  %first = extractvalue %Stage %stage, 2
  %end = extractvalue %Stage %stage, 3
  br label %resolve
resolve:
  %entry.number = phi i64 [%first, %fetch], [%entry.next, %resolve]
  %argument.at = getelementptr %Argument, ptr %table, i64 %entry.number
  %argument = load %Argument, ptr %argument.at
  %region = extractvalue %Argument %argument, 0
  %offset = extractvalue %Argument %argument, 1
  %base.at = getelementptr ptr, ptr %regions, i64 %region
  %base = load ptr, ptr %base.at
  %address = getelementptr i8, ptr %base, i64 %offset
  %position = sub i64 %entry.number, %first
  %position.at = getelementptr ptr, ptr %arguments, i64 %position
  store ptr %address, ptr %position.at
  %entry.next = add i64 %entry.number, 1
  %unresolved = icmp ult i64 %entry.next, %end
  br i1 %unresolved, label %resolve, label %choose
choose:
  %one.thread = icmp eq i64 %threads, 1
  %one.item = icmp eq i64 %items, 1
  %serial = or i1 %one.thread, %one.item
  br i1 %serial, label %alone, label %together
alone:
  call void %function(ptr %arguments, ptr %scratch, i64 0, i64 %items)
  br label %next
together:
  call void @share(ptr %pool, ptr %function, i64 %items)
  br label %next
exit:
  %running.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  store atomic i64 0, ptr %running.at monotonic, align 8
  ret void
}

; The bytes of zeroed, cache-aligned memory that a pool needs.
define i64 @strop_pool_bytes(i64 %threads) nounwind {
  %end = getelementptr %Pool, ptr null, i64 0, i32 15, i64 %threads
  %bytes = ptrtoint ptr %end to i64
  ret i64 %bytes
}

; Start %threads - 1 workers. If the system refuses one, the others take over its items.
; %arguments must have room for the longest argument list.
define void @strop_pool_start(ptr %pool, i64 %threads, ptr %scratch, i64 %stride, ptr %arguments) nounwind {
entry:
  store i64 %threads, ptr %pool
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr %scratch, ptr %scratch.at
  %stride.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store i64 %stride, ptr %stride.at
  %arguments.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store ptr %arguments, ptr %arguments.at
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 13
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 14
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %next
next:
  %previous = phi i64 [0, %entry], [%number, %spawn], [%number, %refused]
  %number = add i64 %previous, 1
  %more = icmp ult i64 %number, %threads
  br i1 %more, label %spawn, label %exit
spawn:
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 15, i64 %number
  %pool.at = getelementptr %Slot, ptr %slot, i64 0, i32 2
  store ptr %pool, ptr %pool.at
  %number.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  store i64 %number, ptr %number.at
  %handle.at = getelementptr %Slot, ptr %slot, i64 0, i32 4
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, ptr %slot)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %refused, label %next
refused:
  store i64 0, ptr %handle.at
  br label %next
exit:
  ret void
}

define void @strop_pool_stop(ptr %pool) nounwind {
entry:
  %threads = load i64, ptr %pool
  call void @wake(ptr %pool, i64 1)
  br label %next
next:
  %previous = phi i64 [0, %entry], [%number, %look], [%number, %join]
  %number = add i64 %previous, 1
  %more = icmp ult i64 %number, %threads
  br i1 %more, label %look, label %exit
look:
  %handle.at = getelementptr %Pool, ptr %pool, i64 0, i32 15, i64 %number, i32 4
  %handle = load i64, ptr %handle.at
  %exists = icmp ne i64 %handle, 0
  br i1 %exists, label %join, label %next
join:
  call i32 @pthread_join(i64 %handle, ptr null)
  br label %next
exit:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 13
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 14
  call i32 @pthread_cond_destroy(ptr %condition)
  call i32 @pthread_mutex_destroy(ptr %mutex)
  ret void
}
