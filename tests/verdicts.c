// Uses as much of one resource as it is told to, and exits at once. Usage: HOW AMOUNT
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void *allocate(size_t bytes) {
  void *start = mmap(0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memset(start, 1, bytes);
}

int main(int count, char **words) {
  const char *how = words[1];
  long amount = atol(words[2]);
  if (strstr(how, "child") && fork() > 0) return wait(0) < 0;
  if (strstr(how, "mapping")) {
    // Pages of a file are not the run's memory.
    int file = open("large", O_RDONLY);
    long length = lseek(file, 0, SEEK_END);
    volatile char *start = mmap(0, length, PROT_READ, MAP_PRIVATE, file, 0);
    for (long at = 0; at < length; at += 4096) start[at];
  }
  if (strstr(how, "keep")) allocate(amount);
  if (strstr(how, "free")) munmap(allocate(amount), amount);
  if (strstr(how, "compute")) while (clock() < amount * 1000) {}
  if (strstr(how, "sleep")) usleep(amount * 1000);
  if (strstr(how, "print")) return write(1, allocate(amount), amount) != amount;
  return 0;
}
