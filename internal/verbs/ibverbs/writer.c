//go:build linux && cgo

#include "shim.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

struct vl_write {
	pthread_t thread;
	int fd, error;
	uintptr_t message;
	size_t size;
};

static void *run_write(void *argument)
{
	struct vl_write *job = argument;
	job->error = write(job->fd, (void *)job->message, job->size) < 0 ? errno : 0;
	return NULL;
}

int vl_start_write(int fd, uintptr_t message, size_t size, struct vl_write **started)
{
	struct vl_write *job = malloc(sizeof *job);
	if (!job)
		return ENOMEM;
	*job = (struct vl_write){.fd = fd, .message = message, .size = size};
	// The child blocks every signal, so that Go's handlers never run on it.
	sigset_t all, before;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int error = pthread_create(&job->thread, NULL, run_write, job);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (error)
		free(job);
	else
		*started = job;
	return error;
}

int vl_finish_write(struct vl_write *job)
{
	pthread_join(job->thread, NULL);
	int error = job->error;
	free(job);
	return error;
}
