/* For LD_PRELOAD: makes each stat, open, listing and unlink under LAG_ROOT wait LAG_US
 * microseconds, as on a network disk. Counts them in the first 8 bytes of the file LAG_COUNT. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define DESCRIPTORS 65536

static const char *root;
static struct timespec delay;
static long *count;            /* mapped, so that forked processes add to it too */
static char slow[DESCRIPTORS]; /* whether each descriptor was opened under the root */

__attribute__((constructor)) static void start(void) {
  long micros = atol(getenv("LAG_US"));
  delay = (struct timespec){micros / 1000000, micros % 1000000 * 1000};
  int fd = syscall(SYS_openat, AT_FDCWD, getenv("LAG_COUNT"), O_RDWR);
  count = mmap(0, sizeof *count, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  close(fd);
  root = getenv("LAG_ROOT");
}

/* Waits if the path is under the root, and says whether it is. */
static int lag(int directory, const char *path) {
  if (!root || !path) return 0;
  int under = path[0] == '/' ? !strncmp(path, root, strlen(root))
                             : directory >= 0 && directory < DESCRIPTORS && slow[directory];
  if (under) {
    int saved = errno;
    __atomic_add_fetch(count, 1, __ATOMIC_RELAXED);
    nanosleep(&delay, 0);
    errno = saved;
  }
  return under;
}

static int opened(int directory, const char *path, int flags, int mode) {
  int under = lag(directory, path);
  int fd = syscall(SYS_openat, directory, path, flags, mode);
  if (fd >= 0 && fd < DESCRIPTORS) slow[fd] = under;
  return fd;
}

#define REAL(name) \
  static __typeof__(name) *real; \
  if (!real) real = dlsym(RTLD_NEXT, #name)

#define STAT(name, type) \
  int name(const char *path, type *out) { \
    REAL(name); \
    lag(AT_FDCWD, path); \
    return real(path, out); \
  }

#define STAT_AT(name, type) \
  int name(int directory, const char *path, type *out, int flags) { \
    REAL(name); \
    lag(directory, path); \
    return real(directory, path, out, flags); \
  }

#define OPEN(name, directory, ...) \
  int name(__VA_ARGS__, int flags, ...) { \
    va_list rest; \
    va_start(rest, flags); \
    int mode = va_arg(rest, int); \
    va_end(rest); \
    return opened(directory, path, flags, mode); \
  }

STAT(stat, struct stat)
STAT(lstat, struct stat)
STAT(stat64, struct stat64)
STAT(lstat64, struct stat64)
STAT_AT(fstatat, struct stat)
STAT_AT(fstatat64, struct stat64)
OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(openat, at, int at, const char *path)
OPEN(openat64, at, int at, const char *path)

DIR *opendir(const char *path) {
  REAL(opendir);
  int under = lag(AT_FDCWD, path);
  DIR *directory = real(path);
  if (directory && dirfd(directory) < DESCRIPTORS) slow[dirfd(directory)] = under;
  return directory;
}

DIR *fdopendir(int fd) {
  REAL(fdopendir);
  lag(fd, ".");
  return real(fd);
}

int unlink(const char *path) {
  REAL(unlink);
  lag(AT_FDCWD, path);
  return real(path);
}

int unlinkat(int directory, const char *path, int flags) {
  REAL(unlinkat);
  lag(directory, path);
  return real(directory, path, flags);
}
