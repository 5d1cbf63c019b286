// Preloaded, it has the disk under any folder `out` fill up for two seconds.
//
// That happens halfway through a write to a file whose path holds FULL_DISK_AT, once FULL_DISK_AFTER such writes have passed.

#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static atomic_long full_until_ms;
static atomic_long matching_writes;

static long now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// How many of `count` bytes fit, or -1 with errno set.
static ssize_t room_for(int file, size_t count) {
  char link[32];
  char path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/out/")) return count;
  if (now_ms() < full_until_ms) {
    errno = ENOSPC;
    return -1;
  }
  if (strstr(path, getenv("FULL_DISK_AT")) && matching_writes++ == atol(getenv("FULL_DISK_AFTER"))) {
    full_until_ms = now_ms() + 2000;
    return (count + 1) / 2;
  }
  return count;
}

ssize_t write(int file, const void *bytes, size_t count) {
  ssize_t room = room_for(file, count);
  return room < 0 ? -1 : syscall(SYS_write, file, bytes, room);
}

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
  ssize_t room = room_for(file, count);
  return room < 0 ? -1 : syscall(SYS_pwrite64, file, bytes, room, offset);
}
