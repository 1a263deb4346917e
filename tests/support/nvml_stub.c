/* A stand-in for libnvidia-ml.so.1, so that tests can drive the real pynvml.
 * Each value is the file $NVML_STUB/<handle>/<name>. A missing file is "Not Supported".
 * Card i has the handle i + 1, and its MIG instance j has 100 * (i + 1) + j. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long u64;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } Pci;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;
typedef struct { long device; u64 kind, data; unsigned gpu_instance, compute_instance; } Event;
typedef struct { unsigned id, scope; long at, latency; unsigned type, result; u64 value; } Field;

typedef struct { unsigned pid; u64 at; unsigned sm, memory, encoder, decoder; } Load;
typedef struct { const char *cgroup; u64 soft, hard, used; } Limits;
typedef struct { int pid; long mib; int percent; } User;

/* What a supervisor starts has only the library's path, which is the same folder. */
static FILE *opened(long handle, const char *name, const char *mode) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%ld/%s", getenv("NVML_STUB") ?: getenv("LD_LIBRARY_PATH"), handle, name);
    return fopen(path, mode);
}

static int load(long handle, const char *name, char *out, unsigned size) {
    FILE *file = opened(handle, name, "r");
    if (!file) return UNSUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return OK;
}

static int text(long handle, const char *name, char *out, unsigned size) {
    char fault[16];
    while (load(handle, "fault", fault, sizeof fault) == OK) {
        if (!strcmp(fault, "lost")) return LOST;
        if (!strcmp(fault, "crash")) raise(SIGSEGV);
        usleep(50000); /* hang */
    }
    return load(handle, name, out, size);
}

static int wide(long handle, const char *name, u64 *out) {
    char digits[32];
    int result = text(handle, name, digits, sizeof digits);
    if (result == OK) *out = strtoull(digits, NULL, 10);
    return result;
}

static int number(long handle, const char *name, unsigned *out) {
    u64 value = 0;
    int result = wide(handle, name, &value);
    *out = value;
    return result;
}

static int of_link(long handle, const char *name, unsigned link, unsigned *out) {
    char numbered[32];
    snprintf(numbered, sizeof numbered, "%s%u", name, link);
    return number(handle, numbered, out);
}

int nvmlInitWithFlags(unsigned flags) { unsigned error; number(0, "init_error", &error); return error; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "550.54"); return OK; }
int nvmlDeviceGetComputeMode(long h, unsigned *out) { return number(h, "compute_mode", out); }
int nvmlDeviceGetCount_v2(unsigned *out) { return number(0, "count", out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) { *out = index + 1; return OK; }
int nvmlDeviceGetUUID(long h, char *out, unsigned size) { return text(h, "uuid", out, size); }
int nvmlDeviceGetName(long h, char *out, unsigned size) { return text(h, "name", out, size); }
int nvmlDeviceGetMinorNumber(long h, unsigned *out) { return number(h, "minor", out); }
int nvmlDeviceGetPciInfo_v3(long h, Pci *out) { return number(h, "bus", &out->bus); }
int nvmlDeviceGetTemperature(long h, unsigned sensor, unsigned *out) { return number(h, "temperature", out); }
int nvmlDeviceGetPowerUsage(long h, unsigned *out) { return number(h, "power_mw", out); }
int nvmlDeviceGetUtilizationRates(long h, unsigned *out) { return number(h, "utilization", out); }
int nvmlDeviceGetMemoryInfo(long h, u64 *out) { wide(h, "used", out + 2); return wide(h, "total", out); }
int nvmlDeviceGetMigMode(long h, unsigned *now, unsigned *pending) { return number(h, "mig", now); }
int nvmlDeviceGetMaxMigDeviceCount(long h, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(long h, unsigned *out) { return number(h, "gpu_instance", out); }
int nvmlDeviceGetComputeInstanceId(long h, unsigned *out) { return number(h, "compute_instance", out); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(long h, unsigned link, Pci *out) { return of_link(h, "link", link, &out->bus); }
int nvmlDeviceGetNvLinkRemoteDeviceType(long h, unsigned link, unsigned *out) { return of_link(h, "link_kind", link, out); }

int nvmlDeviceGetNvLinkState(long h, unsigned link, unsigned *out) {
    int result = of_link(h, "link", link, out);
    *out = result == OK;
    return result;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long h, unsigned index, long *out) {
    char uuid[96];
    *out = 100 * h + index;
    return load(*out, "uuid", uuid, sizeof uuid) == OK ? OK : NOT_FOUND;
}

int nvmlDeviceGetTotalEccErrors(long h, unsigned kind, unsigned counter, u64 *out) { return wide(h, "ecc", out); }
int nvmlDeviceGetCurrentClocksThrottleReasons(long h, u64 *out) { return wide(h, "throttle", out); }

#ifndef OLD_DRIVER
static volatile char registered[100];
int nvmlEventSetCreate(long *out) { *out = 1; return OK; }
int nvmlDeviceRegisterEvents(long h, u64 kinds, long set) { registered[h] = kinds == 8; return OK; }

/* The file "xid" is one event, maybe with its MIG ids, and is removed when it is delivered. */
int nvmlEventSetWait_v2(long set, Event *out, unsigned timeout_ms) {
    char code[32], path[1024];
    for (long h = 1; h < 100; h++) {
        if (!registered[h] || load(h, "xid", code, sizeof code) != OK) continue;
        *out = (Event){h, 8, 0, -1, -1};
        sscanf(code, "%llu %u %u", &out->data, &out->gpu_instance, &out->compute_instance);
        snprintf(path, sizeof path, "%s/%ld/xid", getenv("NVML_STUB"), h);
        return unlink(path);
    }
    usleep(50000);
    return TIMEOUT;
}
#endif

#ifndef OLD_DRIVER /* without the call, pynvml raises NVMLLibraryMismatchError */
/* The file "users" has lines of PID MIB PERCENT, with -1 for "not available".
 * A process's last line counts, for as long as it lives. */
static unsigned users(long h, User *out) {
    unsigned count = 0, at;
    FILE *file = opened(h, "users", "r");
    for (User user; file && count < 64 && fscanf(file, "%d %ld %d", &user.pid, &user.mib, &user.percent) == 3;) {
        if (kill(user.pid, 0) && errno == ESRCH) continue;
        for (at = 0; at < count && out[at].pid != user.pid;) at++;
        out[at] = user;
        count += at == count;
    }
    if (file) fclose(file);
    return count;
}

int nvmlDeviceGetProcessUtilization(long h, Load *out, unsigned *count, u64 since) {
    User all[64];
    unsigned known = users(h, all), busy = 0;
    if (!out) return *count = 64, TOO_SMALL;
    for (unsigned n = 0; n < known; n++) {
        if (all[n].percent < 0) return UNSUPPORTED;
        if (all[n].percent) out[busy++] = (Load){all[n].pid, since + 1, all[n].percent};
    }
    return (*count = busy) ? OK : NOT_FOUND;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, long *out) {
    char uuid[96];
    for (*out = 1; load(*out, "uuid", uuid, sizeof uuid) == OK; ++*out)
        if (!strcmp(uuid, wanted)) return OK;
    return NOT_FOUND;
}

/* A card with the file "limits" takes them, as lines of CGROUP SOFT HARD. Nothing is held to them. */
int nvmlDeviceSetMemoryLimits_v1(long h, Limits *limits) {
    char known[2];
    if (load(h, "limits", known, sizeof known) != OK) return UNSUPPORTED;
    if (access(limits->cgroup, F_OK)) return NOT_FOUND;
    FILE *file = opened(h, "limits", "a");
    fprintf(file, "%s %llu %llu\n", limits->cgroup, limits->soft, limits->hard);
    return fclose(file);
}

int nvmlDeviceGetMemoryLimits_v1(long h, Limits *out) {
    char cgroup[1024];
    int result = NOT_FOUND;
    FILE *file = opened(h, "limits", "r");
    if (!file) return UNSUPPORTED;
    while (result && fscanf(file, "%1023s %llu %llu", cgroup, &out->soft, &out->hard) == 3)
        if (!strcmp(cgroup, out->cgroup)) result = OK;
    fclose(file);
    return result;
}

static int processes(long h, const char *kind, unsigned *count, Process *out) {
    User all[64];
    unsigned pid, known = strcmp(kind, "pid") ? 0 : users(h, all);
    if (known) {
        if (!out || *count < known) return *count = known, TOO_SMALL;
        for (*count = 0; *count < known; ++*count)
            out[*count] = (Process){all[*count].pid, all[*count].mib < 0 ? -1 : all[*count].mib << 20};
        return OK;
    }
    *count = number(h, kind, &pid) == OK;
    if (!*count) return OK;
    if (!out) return TOO_SMALL;
    out->pid = pid;
    if (wide(h, "pid_used", &out->used) != OK) out->used = -1; /* "not available" */
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long h, unsigned *count, Process *out) { return processes(h, "pid", count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(long h, unsigned *count, Process *out) { return processes(h, "graphics_pid", count, out); }

int nvmlDeviceGetFieldValues(long h, int count, Field *out) {
    out->result = out->id == 230 ? wide(h, "recovery_action", &out->value) : UNSUPPORTED;
    return OK;
}
#endif
