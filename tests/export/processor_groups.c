/* A mock of a large Windows machine, in the place of kernel32's functions. It has two groups, of 3 and of 2 cores, and
 * each core has two hardware threads. The caller is in the second group.
 *
 * The arguments: threads to ask for, the process's mask, whether it is Windows 11, and the job's flags and rate.
 * It prints each thread that starts, with the group and the mask that it is given, if any. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Windows's own declarations would clash with the mocks. */
#define GetActiveProcessorGroupCount real_1
#define GetActiveProcessorCount real_2
#define GetLogicalProcessorInformationEx real_3
#define GetProcessAffinityMask real_4
#define GetThreadGroupAffinity real_5
#define SetThreadGroupAffinity real_6
#define QueryInformationJobObject real_7
#define GetProcAddress real_8
#define GetModuleHandleExW real_9
#include <windows.h>
#undef GetActiveProcessorGroupCount
#undef GetActiveProcessorCount
#undef GetLogicalProcessorInformationEx
#undef GetProcessAffinityMask
#undef GetThreadGroupAffinity
#undef SetThreadGroupAffinity
#undef QueryInformationJobObject
#undef GetProcAddress
#undef GetModuleHandleExW

#include "model.h"

enum { CORES = 5, CORE_BYTES = 48, OWN_GROUP = 1, OWN_MASK = 0xF };
static long settings[5];

WORD GetActiveProcessorGroupCount(void) { return 2; }

DWORD GetActiveProcessorCount(WORD group) { return group == ALL_PROCESSOR_GROUPS ? 2 * CORES : 0; }

BOOL GetLogicalProcessorInformationEx(LOGICAL_PROCESSOR_RELATIONSHIP wanted, char *records, DWORD *length) {
    int has_room = *length >= CORES * CORE_BYTES;
    assert(wanted == RelationProcessorCore);
    *length = CORES * CORE_BYTES;
    for (int number = 0; has_room && number < CORES; number++) {
        SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *core = (void *)(records + number * CORE_BYTES);
        core->Size = CORE_BYTES;
        core->Processor.GroupCount = 1;
        core->Processor.GroupMask[0] = (GROUP_AFFINITY){.Mask = 3ull << 2 * (number % 3), .Group = (WORD)(number / 3)};
    }
    return has_room;
}

BOOL GetProcessAffinityMask(HANDLE process, DWORD_PTR *of_process, DWORD_PTR *of_system) {
    *of_process = (DWORD_PTR)settings[1];
    *of_system = OWN_MASK;
    return process == GetCurrentProcess();
}

BOOL GetThreadGroupAffinity(HANDLE thread, GROUP_AFFINITY *affinity) {
    *affinity = (GROUP_AFFINITY){.Mask = OWN_MASK, .Group = OWN_GROUP};
    return thread == GetCurrentThread();
}

BOOL SetThreadGroupAffinity(HANDLE thread, const GROUP_AFFINITY *affinity, GROUP_AFFINITY *before) {
    assert(thread && !before && !affinity->Reserved[0] && !affinity->Reserved[1] && !affinity->Reserved[2]);
    printf("%d:%x", affinity->Group, (unsigned)affinity->Mask);
    return TRUE;
}

BOOL QueryInformationJobObject(HANDLE job, JOBOBJECTINFOCLASS wanted, DWORD *answer, DWORD bytes, DWORD *written) {
    assert(!job && !written && bytes == sizeof(JOBOBJECT_CPU_RATE_CONTROL_INFORMATION));
    answer[0] = (DWORD)settings[3];
    answer[1] = (DWORD)settings[4];
    return wanted == JobObjectCpuRateControlInformation && settings[3];
}

void *GetProcAddress(HMODULE module, const char *name) {
    return settings[2] && !strcmp(name, "SetThreadSelectedCpuSetMasks") ? module : NULL;
}

/* It is called once for each thread. */
BOOL GetModuleHandleExW(DWORD flags, const void *address, HMODULE *module) {
    (void)flags, (void)address;
    *module = NULL;
    printf(" +");
    return FALSE;
}

int main(int argc, char **argv) {
    for (int first = 1; first < argc; first += 5) {
        for (int number = 0; number < 5; number++) settings[number] = strtol(argv[first + number], NULL, 0);
        model_handle *handle = model_create((int)settings[0]);
        assert(handle);
        model_destroy(handle);
        printf("\n");
    }
    return 0;
}
