// faultfs SERVER CONTROL MOUNT: one host's view of the folder SERVER, as a troubled client has it.
//
// The kernel remembers missing names for 40 s. Files in the folder CONTROL cause the other faults:
//   evicted   While it exists, every call fails with EIO. Files that were open then stay broken,
//             and lose the bytes that they have appended since their last fsync.
//   read-only While it exists, every call that would change something fails with EROFS.
//   cache     If it exists at the start, sizes and times are cached for 40 s, or until an open.
//   skew      The seconds by which every file's time is off.
// A file that is open for reading gives ESTALE once it has been replaced or deleted.

#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int server, control, caches, evictions, was_evicted;
static struct {
  int evictions;
  off_t synced;
} opened[4096];

static int evicted(void) {
  int now = faccessat(control, "evicted", F_OK, 0) == 0;
  evictions += now && !was_evicted;
  return was_evicted = now;
}

static int broken(int fd) {
  if (!evicted() && opened[fd].evictions == evictions) return 0;
  if (opened[fd].synced >= 0 && ftruncate(fd, opened[fd].synced) == 0) opened[fd].synced = -1;
  return 1;
}

static const char* at(const char* path) { return path[1] ? path + 1 : "."; }
static int result(long value) { return value < 0 ? -errno : (int)value; }
#define ON_PATH(call) (evicted() ? -EIO : result(call))
#define ON_FILE(call) (broken(file->fh) ? -EIO : result(call))
#define CHANGE(done) (faccessat(control, "read-only", F_OK, 0) == 0 ? -EROFS : (done))
typedef struct fuse_file_info* File;

static int do_getattr(const char* path, struct stat* status, File file) {
  int failed = file ? ON_FILE(fstat(file->fh, status)) : ON_PATH(lstat(at(path), status));
  int fd = openat(control, "skew", O_RDONLY);
  char text[32] = "";
  if (fd >= 0 && read(fd, text, sizeof text - 1) > 0) status->st_mtime += atol(text);
  if (fd >= 0) close(fd);
  return failed;
}

static int do_readdir(const char* path, void* out, fuse_fill_dir_t fill, off_t offset, File file,
                      enum fuse_readdir_flags flags) {
  if (evicted()) return -EIO;
  DIR* folder = path ? opendir(at(path)) : NULL;
  if (!folder) return -ENOENT;
  for (struct dirent* entry; (entry = readdir(folder));) fill(out, entry->d_name, NULL, 0, 0);
  return closedir(folder);
}

static int do_create(const char* path, mode_t mode, File file) {
  if ((file->flags & O_ACCMODE) != O_RDONLY && CHANGE(0)) return -EROFS;
  int fd = ON_PATH(open(at(path), file->flags & (O_ACCMODE | O_CREAT | O_EXCL | O_TRUNC), mode));
  if (fd < 0) return fd;
  file->fh = fd;
  opened[fd].evictions = evictions;
  // Several processes append to a log, so only a file with one writer loses bytes.
  opened[fd].synced = file->flags & O_APPEND ? -1 : lseek(fd, 0, SEEK_END);
  return 0;
}

static int do_open(const char* path, File file) {
  if (caches) fuse_invalidate_path(fuse_get_context()->fuse, path);
  return do_create(path, 0, file);
}

static int do_read(const char* path, char* out, size_t size, off_t offset, File file) {
  struct stat status;
  if (fstat(file->fh, &status) == 0 && !status.st_nlink) return -ESTALE;
  return ON_FILE(pread(file->fh, out, size, offset));
}

static int do_write(const char* path, const char* data, size_t size, off_t offset, File file) {
  return CHANGE(ON_FILE(pwrite(file->fh, data, size, offset)));
}

static int do_fsync(const char* path, int data_only, File file) {
  if (broken(file->fh)) return -EIO;
  if (opened[file->fh].synced >= 0) opened[file->fh].synced = lseek(file->fh, 0, SEEK_END);
  return 0;
}

static int do_flush(const char* path, File file) { return do_fsync(path, 0, file); }
static int do_release(const char* path, File file) { return close(file->fh); }
static int do_rmdir(const char* path) { return CHANGE(ON_PATH(rmdir(at(path)))); }
static int do_unlink(const char* path) { return CHANGE(ON_PATH(unlink(at(path)))); }
static int do_link(const char* from, const char* to) { return ON_PATH(link(at(from), at(to))); }

static int do_mkdir(const char* path, mode_t mode) {
  return CHANGE(ON_PATH(mkdir(at(path), mode)));
}

static int do_rename(const char* from, const char* to, unsigned flags) {
  return CHANGE(ON_PATH(rename(at(from), at(to))));
}

static int do_chmod(const char* path, mode_t mode, File file) {
  return ON_PATH(chmod(at(path), mode));
}

static void* do_init(struct fuse_conn_info* connection, struct fuse_config* config) {
  if (fchdir(server)) exit(2);  // libfuse has just changed to the root directory.
  config->negative_timeout = 40;
  config->entry_timeout = config->attr_timeout = caches ? 40 : 0;
  config->hard_remove = 1;
  return NULL;
}

int main(int argc, char** argv) {
  static const struct fuse_operations operations = {
      .getattr = do_getattr,
      .readdir = do_readdir,
      .create = do_create,
      .open = do_open,
      .read = do_read,
      .write = do_write,
      .fsync = do_fsync,
      .flush = do_flush,
      .mkdir = do_mkdir,
      .rmdir = do_rmdir,
      .release = do_release,
      .unlink = do_unlink,
      .link = do_link,
      .rename = do_rename,
      .chmod = do_chmod,
      .init = do_init,
  };
  if (argc != 4) return 2;
  if ((server = open(argv[1], O_RDONLY)) < 0 || (control = open(argv[2], O_RDONLY)) < 0) return 2;
  caches = faccessat(control, "cache", F_OK, 0) == 0;
  // Invalidating a file may wait for a read, which another thread must then serve.
  char* arguments[] = {argv[0], "-f", argv[3], "-s"};
  return fuse_main(caches ? 3 : 4, arguments, &operations, NULL);
}
