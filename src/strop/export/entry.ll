; The functions that a library exports. `header.h.in` describes them, and `entry.py` adds the model's tables.
; This is built for the oldest processor of its architecture, and calls no other code until @is_supported agrees.
;
; A handle is one mapping: the arena, the handle's own fields, then the pool and each thread's scratch.

target triple = "$triple"

; name, type, rank, shape, bytes, bytes of one element
%Tensor = type { ptr, ptr, i64, ptr, i64, i64 }
; 0 the mapping, 1 its bytes, 2 whether a run is under way, 3 regions, 4 arguments, 5 the checks' bytes
%Handle = type { ptr, i64, i64, [$regions x ptr], [$arguments x ptr], [$checks x i8] }

declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare hidden i64 @strop_pool_bytes(i64)
declare hidden void @strop_pool_start(ptr, i64, ptr, i64, ptr)
declare hidden void @strop_pool_stop(ptr)
declare hidden void @strop_run(ptr, ptr, ptr, ptr)
declare i64 @llvm.umin.i64(i64, i64)

@strop_weights = external hidden constant i8
; Through a pointer, since large weights may lie further away than an instruction reaches.
@stored_weights = internal global ptr @strop_weights

; %step is a power of two.
define internal i64 @round_up(i64 %number, i64 %step) nounwind {
  %negative = sub i64 0, %number
  %gap = urem i64 %negative, %step
  %rounded = add i64 %number, %gap
  ret i64 %rounded
}

; Zeroed memory, as {the mapping or null, its bytes, the usable start}. From 1 MiB up it is laid out for huge pages.
define internal { ptr, i64, ptr } @allocate(i64 %wanted) nounwind {
entry:
  %huge = icmp uge i64 %wanted, 1048576
  %step = select i1 %huge, i64 2097152, i64 1
  %slack = select i1 %huge, i64 2097152, i64 0
  %whole = call i64 @round_up(i64 %wanted, i64 %step)
  %bytes = add i64 %whole, %slack
  %mapping = call ptr @mmap(ptr null, i64 %bytes, i32 3, i32 $private_anonymous, i32 -1, i64 0)
  %address = ptrtoint ptr %mapping to i64
  %failed = icmp eq i64 %address, -1
  br i1 %failed, label %none, label %mapped
mapped:
  %aligned = call i64 @round_up(i64 %address, i64 %step)
  %start = inttoptr i64 %aligned to ptr
  br i1 %huge, label %advise, label %exit
advise:
  call void @ask_for_huge_pages(ptr %mapping, i64 %bytes)
  br label %exit
exit:
  %with.mapping = insertvalue { ptr, i64, ptr } poison, ptr %mapping, 0
  %with.bytes = insertvalue { ptr, i64, ptr } %with.mapping, i64 %bytes, 1
  %block = insertvalue { ptr, i64, ptr } %with.bytes, ptr %start, 2
  ret { ptr, i64, ptr } %block
none:
  ret { ptr, i64, ptr } zeroinitializer
}

define i32 @export.try_create(i32 %asked, ptr %result) nounwind {
entry:
  %nowhere = icmp eq ptr %result, null
  br i1 %nowhere, label %null, label %ask
ask:
  store ptr null, ptr %result
  %supported = call i1 @is_supported()
  br i1 %supported, label %count, label %unsupported
count:
  %sensible = icmp ule i32 %asked, $most_threads
  br i1 %sensible, label %choose, label %miscounted
choose:
  %given = zext i32 %asked to i64
  %open = icmp eq i32 %asked, 0
  br i1 %open, label %default, label %size
default:
  %cores = call i64 @usable_cores()
  %usual = call i64 @llvm.umin.i64(i64 %cores, i64 $threads)
  br label %size
size:
  %threads = phi i64 [%given, %choose], [%usual, %default]
  %pool.bytes = call i64 @strop_pool_bytes(i64 %threads)
  %pool.end = add i64 %pool.bytes, $pool_offset
  %scratch.offset = call i64 @round_up(i64 %pool.end, i64 4096)
  %scratch.bytes = mul i64 %threads, $scratch_stride
  %own.bytes = add i64 %scratch.offset, %scratch.bytes
  %wanted = add i64 %own.bytes, $arena_bytes
  %block = call { ptr, i64, ptr } @allocate(i64 %wanted)
  %mapping = extractvalue { ptr, i64, ptr } %block, 0
  %failed = icmp eq ptr %mapping, null
  br i1 %failed, label %exhausted, label %fill
fill:
  %bytes = extractvalue { ptr, i64, ptr } %block, 1
  %arena = extractvalue { ptr, i64, ptr } %block, 2
  %handle = getelementptr i8, ptr %arena, i64 $arena_bytes
  store ptr %mapping, ptr %handle
  %bytes.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  store i64 %bytes, ptr %bytes.at
  %weights = load ptr, ptr @stored_weights
  %weights.at = getelementptr %Handle, ptr %handle, i64 0, i32 3, i64 $weights_region
  store ptr %weights, ptr %weights.at
  %arena.at = getelementptr %Handle, ptr %handle, i64 0, i32 3, i64 $arena_region
  store ptr %arena, ptr %arena.at
  br label %next
next:
  %check = phi i64 [0, %fill], [%check.next, %point]
  %more = icmp ult i64 %check, $checks
  br i1 %more, label %point, label %start
point:
  %byte = getelementptr %Handle, ptr %handle, i64 0, i32 5, i64 %check
  %region = add i64 %check, $first_check
  %region.at = getelementptr %Handle, ptr %handle, i64 0, i32 3, i64 %region
  store ptr %byte, ptr %region.at
  %check.next = add i64 %check, 1
  br label %next
start:
  %pool = getelementptr i8, ptr %handle, i64 $pool_offset
  %scratch = getelementptr i8, ptr %handle, i64 %scratch.offset
  %arguments = getelementptr %Handle, ptr %handle, i64 0, i32 4
  call void @strop_pool_start(ptr %pool, i64 %threads, ptr %scratch, i64 $scratch_stride, ptr %arguments)
  store ptr %handle, ptr %result
  ret i32 $OK
null:
  ret i32 $ERROR_NULL
unsupported:
  ret i32 $ERROR_PROCESSOR
miscounted:
  ret i32 $ERROR_THREADS
exhausted:
  ret i32 $ERROR_MEMORY
}

define ptr @export.create(i32 %threads) nounwind {
  %result = alloca ptr
  call i32 @export.try_create(i32 %threads, ptr %result)
  %handle = load ptr, ptr %result
  ret ptr %handle
}

define void @export.destroy(ptr %handle) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %exit, label %stop
stop:
  %pool = getelementptr i8, ptr %handle, i64 $pool_offset
  call void @strop_pool_stop(ptr %pool)
  %mapping = load ptr, ptr %handle
  %bytes.at = getelementptr %Handle, ptr %handle, i64 0, i32 1
  %bytes = load i64, ptr %bytes.at
  call i32 @munmap(ptr %mapping, i64 %bytes)
  br label %exit
exit:
  ret void
}

; Check the caller's buffers, and make them regions. That of an empty tensor may be anything.
define internal i32 @bind(ptr %regions, ptr %buffers, ptr %tensors, i64 %count) nounwind {
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%number.next, %keep]
  %more = icmp ult i64 %number, %count
  br i1 %more, label %listed, label %exit
listed:
  %unlisted = icmp eq ptr %buffers, null
  br i1 %unlisted, label %null, label %fetch
fetch:
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %number
  %buffer = load ptr, ptr %buffer.at
  %bytes.at = getelementptr %Tensor, ptr %tensors, i64 %number, i32 4
  %bytes = load i64, ptr %bytes.at
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %keep, label %present
present:
  %missing = icmp eq ptr %buffer, null
  br i1 %missing, label %null, label %aligned
aligned:
  %element.at = getelementptr %Tensor, ptr %tensors, i64 %number, i32 5
  %element = load i64, ptr %element.at
  %mask = sub i64 %element, 1
  %address = ptrtoint ptr %buffer to i64
  %excess = and i64 %address, %mask
  %askew = icmp ne i64 %excess, 0
  br i1 %askew, label %misaligned, label %keep
keep:
  %region = select i1 %empty, ptr %regions, ptr %buffer
  %region.at = getelementptr ptr, ptr %regions, i64 %number
  store ptr %region, ptr %region.at
  %number.next = add i64 %number, 1
  br label %next
exit:
  ret i32 $OK
null:
  ret i32 $ERROR_NULL
misaligned:
  ret i32 $ERROR_ALIGNMENT
}

define i32 @export.run(ptr %handle, ptr %inputs, ptr %outputs) nounwind {
entry:
  %none = icmp eq ptr %handle, null
  br i1 %none, label %null, label %claim
claim:
  %running.at = getelementptr %Handle, ptr %handle, i64 0, i32 2
  %running = atomicrmw xchg ptr %running.at, i64 1 acquire
  %taken = icmp ne i64 %running, 0
  br i1 %taken, label %busy, label %bind.inputs
bind.inputs:
  %input.regions = getelementptr %Handle, ptr %handle, i64 0, i32 3, i64 $first_input
  %input.status = call i32 @bind(ptr %input.regions, ptr %inputs, ptr @inputs, i64 $inputs)
  %inputs.bound = icmp eq i32 %input.status, $OK
  br i1 %inputs.bound, label %bind.outputs, label %exit
bind.outputs:
  %output.regions = getelementptr ptr, ptr %input.regions, i64 $inputs
  %output.status = call i32 @bind(ptr %output.regions, ptr %outputs, ptr @outputs, i64 $outputs)
  %outputs.bound = icmp eq i32 %output.status, $OK
  br i1 %outputs.bound, label %run, label %exit
run:
  %pool = getelementptr i8, ptr %handle, i64 $pool_offset
  %regions = getelementptr %Handle, ptr %handle, i64 0, i32 3
  call void @strop_run(ptr %pool, ptr @program, ptr %regions, ptr null)
  br label %next
next:
  %check = phi i32 [0, %run], [%check.next, %look]
  %more = icmp ult i32 %check, $checks
  br i1 %more, label %look, label %exit
look:
  %byte.at = getelementptr %Handle, ptr %handle, i64 0, i32 5, i32 %check
  %byte = load i8, ptr %byte.at
  %failed = icmp ne i8 %byte, 0
  %check.status = add i32 %check, $ERROR_INPUT
  %check.next = add i32 %check, 1
  br i1 %failed, label %exit, label %next
exit:
  %status = phi i32 [%input.status, %bind.inputs], [%output.status, %bind.outputs], [$OK, %next], [%check.status, %look]
  store atomic i64 0, ptr %running.at release, align 8
  ret i32 %status
null:
  ret i32 $ERROR_NULL
busy:
  ret i32 $ERROR_BUSY
}

define internal ptr @describe(ptr %tensors, i32 %count, i32 %number) nounwind {
  %exists = icmp ult i32 %number, %count
  %tensor = getelementptr %Tensor, ptr %tensors, i32 %number
  %result = select i1 %exists, ptr %tensor, ptr null
  ret ptr %result
}

define ptr @export.input(i32 %number) nounwind {
  %tensor = call ptr @describe(ptr @inputs, i32 $inputs, i32 %number)
  ret ptr %tensor
}

define ptr @export.output(i32 %number) nounwind {
  %tensor = call ptr @describe(ptr @outputs, i32 $outputs, i32 %number)
  ret ptr %tensor
}

; The table of messages ends with the one for unknown codes.
define ptr @export.error_text(i32 %status) nounwind {
  %wide = zext i32 %status to i64
  %number = call i64 @llvm.umin.i64(i64 %wide, i64 $statuses)
  %message.at = getelementptr ptr, ptr @messages, i64 %number
  %message = load ptr, ptr %message.at
  ret ptr %message
}
