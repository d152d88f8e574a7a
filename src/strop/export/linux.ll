; What `entry.ll` needs of Linux.

declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fclose(ptr)
declare ptr @fgets(ptr, i32, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @sscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i64 @strlen(ptr)
declare i32 @strncmp(ptr, ptr, i64)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)
declare i64 @llvm.umax.i64(i64, i64)

define internal void @ask_for_huge_pages(ptr %start, i64 %bytes) nounwind {
  call i32 @madvise(ptr %start, i64 %bytes, i32 14)
  ret void
}

; The physical cores that this thread may use, within the process's CPU quota. `default_threads` does this in Python.
define internal i64 @usable_cores() nounwind {
  %cores = call i64 @physical_cores()
  %quota = call i64 @cpu_quota()
  %fewer = call i64 @llvm.umin.i64(i64 %cores, i64 %quota)
  %usable = call i64 @llvm.umax.i64(i64 %fewer, i64 1)
  ret i64 %usable
}

; Room for the longest path.
%Text = type [4096 x i8]

@for_reading = internal constant [3 x i8] c"re\00"
@joined = internal constant [6 x i8] c"%s/%s\00"
@two_numbers = internal constant [8 x i8] c"%ld %ld\00"

; Read up to two numbers from the start of a file. What the file does not give keeps its value.
define internal void @read_numbers(ptr %folder, ptr %name, ptr %first, ptr %second) nounwind {
entry:
  %path = alloca %Text
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 4096, ptr @joined, ptr %folder, ptr %name)
  %file = call ptr @fopen(ptr %path, ptr @for_reading)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %exit, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two_numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %exit
exit:
  ret void
}

@topology = internal constant [40 x i8] c"/sys/devices/system/cpu/cpu%ld/topology\00"
@siblings = internal constant [21 x i8] c"thread_siblings_list\00"

; A core goes by the first of its hardware threads. With over 1024 of those, the system leaves %allowed full.
define internal i64 @physical_cores() nounwind {
entry:
  %allowed = alloca <16 x i64>
  %seen = alloca <16 x i64>
  %folder = alloca [64 x i8]
  %core.at = alloca i64
  %unused = alloca i64
  store <16 x i64> splat (i64 -1), ptr %allowed
  store <16 x i64> zeroinitializer, ptr %seen
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %allowed)
  br label %look
look:
  %cpu = phi i64 [0, %entry], [%cpu.next, %next]
  %cores = phi i64 [0, %entry], [%cores.next, %next]
  %is.allowed = call i1 @test_and_set(ptr %allowed, i64 %cpu)
  br i1 %is.allowed, label %count, label %next
count:
  store i64 %cpu, ptr %core.at
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %folder, i64 64, ptr @topology, i64 %cpu)
  call void @read_numbers(ptr %folder, ptr @siblings, ptr %core.at, ptr %unused)
  %core = load i64, ptr %core.at
  %is.known = call i1 @test_and_set(ptr %seen, i64 %core)
  %one.more = add i64 %cores, 1
  %counted = select i1 %is.known, i64 %cores, i64 %one.more
  br label %next
next:
  %cores.next = phi i64 [%cores, %look], [%counted, %count]
  %cpu.next = add i64 %cpu, 1
  %more = icmp ult i64 %cpu.next, 1024
  br i1 %more, label %look, label %exit
exit:
  ret i64 %cores.next
}

; Set one of 1024 bits, and return whether it was set before.
define internal i1 @test_and_set(ptr %bits, i64 %number) nounwind {
  %within = urem i64 %number, 1024
  %word.number = udiv i64 %within, 64
  %place = urem i64 %within, 64
  %bit = shl i64 1, %place
  %word.at = getelementptr i64, ptr %bits, i64 %word.number
  %word = load i64, ptr %word.at
  %changed = or i64 %word, %bit
  store i64 %changed, ptr %word.at
  %was.set = icmp eq i64 %changed, %word
  ret i1 %was.set
}

@groups_file = internal constant [18 x i8] c"/proc/self/cgroup\00"
@version_2_line = internal constant [13 x i8] c"0::%4095[^\0A]\00"
@version_1_line = internal constant [23 x i8] c"%*d:%255[^:]:%4095[^\0A]\00"
@in_commas = internal constant [5 x i8] c",%s,\00"
@cpu_in_commas = internal constant [6 x i8] c",cpu,\00"

; Find the process's control group: that of version 1's `cpu` controller if there is one, else that of version 2.
define internal void @find_group(ptr %group) nounwind {
entry:
  %line = alloca %Text
  %controllers = alloca [256 x i8]
  %list = alloca [260 x i8]
  %other.group = alloca %Text
  store i8 0, ptr %group
  %file = call ptr @fopen(ptr @groups_file, ptr @for_reading)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %exit, label %next
next:
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %ended = icmp eq ptr %read, null
  br i1 %ended, label %close, label %parse
parse:
  call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @version_2_line, ptr %group)
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @version_1_line, ptr %controllers, ptr %other.group)
  %is.version.1 = icmp eq i32 %fields, 2
  br i1 %is.version.1, label %search, label %next
search:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %list, i64 260, ptr @in_commas, ptr %controllers)
  %found = call ptr @strstr(ptr %list, ptr @cpu_in_commas)
  %has.cpu = icmp ne ptr %found, null
  br i1 %has.cpu, label %take, label %next
take:
  call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @version_1_line, ptr %controllers, ptr %group)
  br label %close
close:
  call i32 @fclose(ptr %file)
  br label %exit
exit:
  ret void
}

@mounts_file = internal constant [21 x i8] c"/proc/self/mountinfo\00"
@mount_line = internal constant [26 x i8] c"%*d %*d %*s %4095s %4095s\00"
@group_mount = internal constant [10 x i8] c" - cgroup\00"

; The processors that the tightest quota allows, or all ones. Every mount of control groups is tried, since only
; that of the `cpu` controller has files of quotas. A mount shows the groups from its %root down.
define internal i64 @cpu_quota() nounwind {
entry:
  %group = alloca %Text
  %line = alloca %Text
  %root = alloca %Text
  %point = alloca %Text
  call void @find_group(ptr %group)
  %file = call ptr @fopen(ptr @mounts_file, ptr @for_reading)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %unlimited, label %next
next:
  %quota = phi i64 [-1, %entry], [%quota, %parse], [%quota, %compare], [%tighter, %climb]
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %ended = icmp eq ptr %read, null
  br i1 %ended, label %close, label %parse
parse:
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @mount_line, ptr %root, ptr %point)
  %is.whole = icmp eq i32 %fields, 2
  %type = call ptr @strstr(ptr %line, ptr @group_mount)
  %has.groups = icmp ne ptr %type, null
  %is.wanted = and i1 %is.whole, %has.groups
  br i1 %is.wanted, label %compare, label %next
compare:
  %root.length = call i64 @strlen(ptr %root)
  %difference = call i32 @strncmp(ptr %group, ptr %root, i64 %root.length)
  %shows.group = icmp eq i32 %difference, 0
  br i1 %shows.group, label %climb, label %next
climb:
  %below = getelementptr i8, ptr %group, i64 %root.length
  %here = call i64 @quota_with_ancestors(ptr %point, ptr %below)
  %tighter = call i64 @llvm.umin.i64(i64 %quota, i64 %here)
  br label %next
close:
  call i32 @fclose(ptr %file)
  ret i64 %quota
unlimited:
  ret i64 -1
}

@version_2_quota = internal constant [8 x i8] c"cpu.max\00"
@version_1_quota = internal constant [17 x i8] c"cpu.cfs_quota_us\00"
@version_1_period = internal constant [18 x i8] c"cpu.cfs_period_us\00"

; The tightest quota in the folder %point/%below and in those above it, up to %point. It is rounded up.
define internal i64 @quota_with_ancestors(ptr %point, ptr %below) nounwind {
entry:
  %folder = alloca %Text
  %time.at = alloca i64
  %period.at = alloca i64
  %unused = alloca i64
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %folder, i64 4096, ptr @joined, ptr %point, ptr %below)
  %point.length = call i64 @strlen(ptr %point)
  %point.end = getelementptr i8, ptr %folder, i64 %point.length
  br label %read
read:
  %quota = phi i64 [-1, %entry], [%quota.next, %up]
  ; With no limit, the time is "max" or -1.
  store i64 -1, ptr %time.at
  store i64 -1, ptr %period.at
  call void @read_numbers(ptr %folder, ptr @version_2_quota, ptr %time.at, ptr %period.at)
  call void @read_numbers(ptr %folder, ptr @version_1_quota, ptr %time.at, ptr %unused)
  call void @read_numbers(ptr %folder, ptr @version_1_period, ptr %period.at, ptr %unused)
  %time = load i64, ptr %time.at
  %period = load i64, ptr %period.at
  %has.time = icmp sgt i64 %time, 0
  %has.period = icmp sgt i64 %period, 0
  %is.limited = and i1 %has.time, %has.period
  br i1 %is.limited, label %divide, label %next
divide:
  %almost = sub i64 %time, 1
  %whole = udiv i64 %almost, %period
  %processors = add i64 %whole, 1
  %tighter = call i64 @llvm.umin.i64(i64 %quota, i64 %processors)
  br label %next
next:
  %quota.next = phi i64 [%quota, %read], [%tighter, %divide]
  %last.slash = call ptr @strrchr(ptr %folder, i32 47)
  %is.top = icmp ult ptr %last.slash, %point.end
  br i1 %is.top, label %exit, label %up
up:
  store i8 0, ptr %last.slash
  br label %read
exit:
  ret i64 %quota.next
}
