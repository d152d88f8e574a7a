/* Loads and unloads DLLs. With PLUGIN, this is itself a DLL, which holds a handle of `model.dll` for its whole life. */
#include <assert.h>
#include <windows.h>

#include "model.h"

static float input[model_INPUT_0_BYTES / 4], output[model_OUTPUT_0_BYTES / 4];
static const void *inputs[] = {input};
static void *outputs[] = {output};

#ifdef PLUGIN

/* Windows holds the loader's lock during both calls, as it does for the static objects of C++. */
BOOL DllMainCRTStartup(HINSTANCE module, DWORD reason, void *reserved) {
    static model_handle *handle;
    (void)module, (void)reserved;
    if (reason == DLL_PROCESS_ATTACH) return (handle = model_create(3)) && !model_run(handle, inputs, outputs);
    if (reason == DLL_PROCESS_DETACH) model_destroy(handle);
    return TRUE;
}

#else

#define FUNCTION(name) ((__typeof__(&name))(void (*)(void))GetProcAddress(module, #name))

static int is_unloaded_soon(void) {
    for (int wait = 0; wait < 2000 && GetModuleHandleA("model.dll"); wait++) Sleep(5);
    return !GetModuleHandleA("model.dll");
}

static HMODULE run_once(int is_destroyed) {
    HMODULE module = LoadLibraryA("model.dll");
    assert(module);
    model_handle *handle = FUNCTION(model_create)(3);
    assert(handle && !FUNCTION(model_run)(handle, inputs, outputs));
    if (is_destroyed) FUNCTION(model_destroy)(handle);
    FreeLibrary(module);
    return module;
}

static size_t committed_bytes(void) {
    size_t total = 0;
    MEMORY_BASIC_INFORMATION region;
    for (char *at = NULL; VirtualQuery(at, &region, sizeof region); at += region.RegionSize)
        if (region.State == MEM_COMMIT && region.Type == MEM_PRIVATE) total += region.RegionSize;
    return total;
}

/* Handles are small numbers, and the lowest free one is given out first. */
static size_t next_handle(void) {
    HANDLE event = CreateEventA(NULL, 0, 0, NULL);
    CloseHandle(event);
    return (size_t)event;
}

int main(void) {
    run_once(1);
    assert(is_unloaded_soon());
    size_t bytes = committed_bytes(), handle = next_handle();
    for (int turn = 0; turn < 20; turn++) run_once(1);
    assert(is_unloaded_soon() && next_handle() <= handle + 32);
    for (int wait = 0; wait < 2000 && committed_bytes() > bytes + (10 << 20); wait++) Sleep(5);
    assert(committed_bytes() <= bytes + (10 << 20)); /* Wine keeps the stack of the last thread that ended */

    HMODULE plugin = LoadLibraryA("plugin.dll");
    assert(plugin);
    Sleep(200); /* its threads can start only now */
    FreeLibrary(plugin);
    assert(is_unloaded_soon());

    run_once(0); /* its threads are still spinning */
    Sleep(50);
    assert(GetModuleHandleA("model.dll"));
    return LoadLibraryA("plugin.dll") ? 0 : 1; /* which destroys its handle once Windows has ended all other threads */
}

#endif
