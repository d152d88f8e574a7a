; What `entry.ll` needs of macOS, which has no huge pages to ask for.

declare i32 @sysctlbyname(ptr, ptr, ptr, ptr, i64)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i32 @strcmp(ptr, ptr)

define internal void @ask_for_huge_pages(ptr %start, i64 %bytes) nounwind {
  ret void
}

; Read the setting whose name is %format with %level in it. If there is none, %value stays as it is.
define internal i1 @read_setting(ptr %format, i32 %level, ptr %value, i64 %room) nounwind {
  %setting = alloca [64 x i8]
  %room.at = alloca i64
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %setting, i64 64, ptr %format, i32 %level)
  store i64 %room, ptr %room.at
  %error = call i32 @sysctlbyname(ptr %setting, ptr %value, ptr %room.at, ptr null, i64 0)
  %exists = icmp eq i32 %error, 0
  ret i1 %exists
}

@all_cores = internal constant [15 x i8] c"hw.physicalcpu\00"
@level_cores = internal constant [27 x i8] c"hw.perflevel%d.physicalcpu\00"
@level_name = internal constant [20 x i8] c"hw.perflevel%d.name\00"
@efficiency = internal constant [11 x i8] c"Efficiency\00"

; The cores of the first performance level, and of each later one that is not for efficiency. `targets/apple.py`
; does this in Python, and says why.
define internal i64 @usable_cores() nounwind {
entry:
  %count.at = alloca i32
  %name = alloca [64 x i8]
  store i32 1, ptr %count.at
  ; Before macOS 12 there are no levels.
  call i1 @read_setting(ptr @all_cores, i32 0, ptr %count.at, i64 4)
  call i1 @read_setting(ptr @level_cores, i32 0, ptr %count.at, i64 4)
  %first = load i32, ptr %count.at
  br label %next
next:
  %previous = phi i32 [0, %entry], [%level, %judge], [%level, %add]
  %cores = phi i32 [%first, %entry], [%cores, %judge], [%cores.next, %add]
  %level = add i32 %previous, 1
  %exists = call i1 @read_setting(ptr @level_name, i32 %level, ptr %name, i64 64)
  br i1 %exists, label %judge, label %exit
judge:
  %difference = call i32 @strcmp(ptr %name, ptr @efficiency)
  %is.slow = icmp eq i32 %difference, 0
  br i1 %is.slow, label %next, label %add
add:
  store i32 0, ptr %count.at
  call i1 @read_setting(ptr @level_cores, i32 %level, ptr %count.at, i64 4)
  %count = load i32, ptr %count.at
  %cores.next = add i32 %cores, %count
  br label %next
exit:
  %wide = zext i32 %cores to i64
  ret i64 %wide
}
