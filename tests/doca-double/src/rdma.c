/* RDMA contexts with one connection each. Reads and writes go straight to the process that owns the
 * pages, but only over a connection that ends at the process that exported them. */
#include "internal.h"

#include <pthread.h>
#include <sys/uio.h>
#include <time.h>

#define ADDRESS_MAGIC 0x616d6472
#define PAYLOAD_DELAY_MICROS 10000

struct address {
	uint32_t magic, permissions;
	pid_t process;
	uint64_t name;
	enum side device;
};
struct doca_rdma {
	struct doca_ctx ctx;
	struct doca_dev *dev;
	struct address ours, peer;
	uint32_t send_queue_size, receive_queue_size;
	int listener, in, out;
	struct pool send, receive, read, write;
};
#define RDMA(task) ((struct doca_rdma *)(task)->ctx)

static doca_error_t start(struct doca_ctx *ctx)
{
	struct doca_rdma *rdma = (struct doca_rdma *)ctx;
	if (!has_gid(rdma->dev->info))
		return DOCA_ERROR_NOT_SUPPORTED;
	rdma->listener = listen_on("rdma", "", rdma->ours.name);
	return DOCA_SUCCESS;
}

static doca_error_t admit(struct doca_task *task)
{
	struct doca_rdma *rdma = RDMA(task);
	REQUIRE(rdma->peer.magic, "a task is submitted before the context is connected");
	REQUIRE(rdma->send.used + rdma->read.used + rdma->write.used <= rdma->send_queue_size, "the send queue overflows");
	REQUIRE(rdma->receive.used <= rdma->receive_queue_size, "the receive queue overflows");
	return DOCA_SUCCESS;
}

static void stop(struct doca_ctx *ctx)
{
	struct doca_rdma *rdma = (struct doca_rdma *)ctx;
	close_socket(&rdma->listener);
	close_socket(&rdma->in);
	close_socket(&rdma->out);
}

/* A sender that has gone is not noticed, and so must not wake the receiver either. */
static int socket_of(struct doca_ctx *ctx)
{
	struct doca_rdma *rdma = (struct doca_rdma *)ctx;
	return rdma->in >= 0 && recv(rdma->in, &(char){0}, 1, MSG_PEEK) == 0 ? rdma->listener : rdma->in;
}

static const struct kind kind = {start, NULL, admit, stop, socket_of};

doca_error_t doca_rdma_create(struct doca_dev *dev, struct doca_rdma **out)
{
	LOCKED;
	struct doca_rdma *rdma = *out = new_context(sizeof *rdma, &kind);
	rdma->ours = (struct address){ADDRESS_MAGIC, 0, getpid(), fresh_name(), dev->info->side};
	rdma->listener = rdma->in = rdma->out = -1;
	rdma->send_queue_size = rdma->receive_queue_size = 16;
	(rdma->dev = dev)->users++;
	return DOCA_SUCCESS;
}

doca_error_t doca_rdma_destroy(struct doca_rdma *rdma)
{
	LOCKED;
	rdma->dev->users--;
	return free_context(&rdma->ctx), DOCA_SUCCESS;
}

static doca_error_t configure(struct doca_rdma *rdma, uint32_t *setting, uint32_t value)
{
	REQUIRE(rdma->ctx.state == DOCA_CTX_STATE_IDLE, "a context is configured only while idle");
	return *setting = value, DOCA_SUCCESS;
}

doca_error_t doca_rdma_set_permissions(struct doca_rdma *rdma, uint32_t value) { return configure(rdma, &rdma->ours.permissions, value); }
doca_error_t doca_rdma_set_send_queue_size(struct doca_rdma *rdma, uint32_t value) { return value > MAX_SEND_QUEUE ? DOCA_ERROR_NOT_SUPPORTED : configure(rdma, &rdma->send_queue_size, value); }
doca_error_t doca_rdma_set_recv_queue_size(struct doca_rdma *rdma, uint32_t value) { return value > MAX_RECEIVE_QUEUE ? DOCA_ERROR_NOT_SUPPORTED : configure(rdma, &rdma->receive_queue_size, value); }
doca_error_t doca_rdma_set_gid_index(struct doca_rdma *rdma, uint32_t value) { return configure(rdma, &(uint32_t){0}, value); }
doca_error_t doca_rdma_set_sl(struct doca_rdma *rdma, uint32_t value) { return configure(rdma, &(uint32_t){0}, value); }

doca_error_t doca_rdma_export(struct doca_rdma *rdma, const void **blob, size_t *length, struct doca_rdma_connection **connection)
{
	REQUIRE(rdma->ctx.state == DOCA_CTX_STATE_RUNNING, "the context is not running");
	*blob = &rdma->ours;
	*length = sizeof rdma->ours;
	*connection = (struct doca_rdma_connection *)&rdma->peer;
	return DOCA_SUCCESS;
}

static void require_own(struct doca_rdma *rdma, struct doca_rdma_connection *connection)
{
	REQUIRE((void *)connection == &rdma->peer, "the connection is not the one that export returned");
}

doca_error_t doca_rdma_connect(struct doca_rdma *rdma, const void *blob, size_t length, struct doca_rdma_connection *connection)
{
	require_own(rdma, connection);
	REQUIRE(rdma->ctx.state == DOCA_CTX_STATE_RUNNING && !rdma->peer.magic, "a running context connects once");
	struct address peer;
	if (length != sizeof peer || (memcpy(&peer, blob, length), peer.magic != ADDRESS_MAGIC))
		return DOCA_ERROR_INVALID_VALUE;
	rdma->peer = peer;
	rdma->out = connect_to("rdma", "", peer.name);
	return DOCA_SUCCESS;
}

/* A failed task stops its context, unasked. */
static enum outcome fatal_if_failed(struct doca_task *task, enum outcome outcome)
{
	if (outcome == FAILED)
		task->ctx->state = DOCA_CTX_STATE_STOPPING;
	return outcome;
}

static enum outcome run_send(struct doca_task *task) { return task->was_sent ? DONE : fatal_if_failed(task, send_buffer(RDMA(task)->out, task)); }
static enum outcome run_receive(struct doca_task *task) { return receive_buffer(RDMA(task)->listener, &RDMA(task)->in, task); }

/* Lets the sends behind a write arrive before its payload. Completions stay in order. */
static bool is_overtaken(struct doca_task *write)
{
	struct doca_rdma *rdma = RDMA(write);
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	uint64_t micros = now.tv_sec * 1000000ull + now.tv_nsec / 1000;
	if (write->due_micros || !one_in(16))
		return micros < write->due_micros;
	for (struct doca_task *task = write->next; task; task = task->next) {
		if (task->pool != &rdma->send || task->was_sent)
			continue;
		if (!(task->was_sent = send_buffer(rdma->out, task) == DONE))
			break;
		write->due_micros = micros + PAYLOAD_DELAY_MICROS;
	}
	return write->due_micros;
}

struct late_write {
	pid_t owner;
	struct iovec destination;
	char data[];
};

static void *land_late(void *argument)
{
	struct late_write *write = argument;
	usleep(PAYLOAD_DELAY_MICROS);
	process_vm_writev(write->owner, &(struct iovec){write->data, write->destination.iov_len}, 1, &write->destination, 1, 0);
	free(write);
	return NULL;
}

/* A broken device, for `zcstore doctor --test` to catch: a write completes before its data lands. */
static enum outcome complete_early(pid_t owner, const void *data, struct iovec destination)
{
	pthread_t thread;
	struct late_write *write = malloc(sizeof *write + destination.iov_len);
	*write = (struct late_write){owner, destination};
	memcpy(write->data, data, destination.iov_len);
	REQUIRE(!pthread_create(&thread, NULL, land_late, write) && !pthread_detach(thread), "the double cannot start a thread");
	return DONE;
}

static enum outcome run_transfer(struct doca_task *task)
{
	struct doca_rdma *rdma = RDMA(task);
	struct doca_buf *from = task->source, *to = task->destination;
	bool is_write = task->pool == &rdma->write;
	const struct doca_mmap *remote = (is_write ? to : from)->mmap;
	uint32_t needed = is_write ? DOCA_ACCESS_FLAG_RDMA_WRITE : DOCA_ACCESS_FLAG_RDMA_READ;
	REQUIRE(remote->range.for_rdma && remote->range.exporter == rdma->peer.process, "the remote buffer was not exported by this connection's peer");
	REQUIRE(remote->range.device == rdma->peer.device, "the remote buffer was exported on another device than the peer's");
	REQUIRE(from->data_length <= MAX_RDMA_BYTES, "a transfer is longer than the device allows");
	REQUIRE(remote->range.permissions & rdma->peer.permissions & needed, "the peer's map or context lacks the permission");
	REQUIRE(from->data_length <= room_in(to), "a transfer runs past the end of its destination");
	if (is_write && LATE_PAYLOAD && is_overtaken(task))
		return WAIT;

	struct iovec source = {from->data, from->data_length}, destination = {to->data + to->data_length, from->data_length};
	if (is_write && getenv("DOCA_DOUBLE_EARLY_COMPLETIONS") && one_in(16))
		return complete_early(remote->range.owner, from->data, destination);
	ssize_t moved = !is_valid(remote) ? -1
			: is_write	  ? process_vm_writev(remote->range.owner, &source, 1, &destination, 1, 0)
					  : process_vm_readv(remote->range.owner, &destination, 1, &source, 1, 0);
	to->data_length += moved > 0 ? moved : 0;
	return fatal_if_failed(task, moved == (ssize_t)from->data_length ? DONE : FAILED);
}

AS_CTX(doca_rdma)
#define KIND(name, run, is_receive)                                                                     \
	AS_TASK(doca_rdma_task_##name)                                                                  \
	doca_error_t doca_rdma_task_##name##_set_conf(struct doca_rdma *rdma, doca_rdma_task_##name##_completion_cb_t done, doca_rdma_task_##name##_completion_cb_t failed, uint32_t size) \
	{ return configure_pool(&rdma->ctx, &rdma->name, POOL(run, is_receive)); }
KIND(send, run_send, false)
KIND(receive, run_receive, true)
KIND(read, run_transfer, false)
KIND(write, run_transfer, false)

doca_error_t doca_rdma_task_receive_allocate_init(struct doca_rdma *rdma, struct doca_buf *to, union doca_data data, struct doca_rdma_task_receive **out)
{
	require_local(to);
	return new_task(&rdma->ctx, &rdma->receive, (struct doca_task){.data = data, .destination = to}, out);
}

doca_error_t doca_rdma_task_send_allocate_init(struct doca_rdma *rdma, struct doca_rdma_connection *connection, const struct doca_buf *from, union doca_data data, struct doca_rdma_task_send **out)
{
	require_own(rdma, connection), require_local(from);
	return new_task(&rdma->ctx, &rdma->send, (struct doca_task){.data = data, .source = (struct doca_buf *)from}, out);
}

doca_error_t doca_rdma_task_read_allocate_init(struct doca_rdma *rdma, struct doca_rdma_connection *connection, const struct doca_buf *from, struct doca_buf *to, union doca_data data, struct doca_rdma_task_read **out)
{
	require_own(rdma, connection), require_local(to);
	return new_task(&rdma->ctx, &rdma->read, (struct doca_task){.data = data, .source = (struct doca_buf *)from, .destination = to}, out);
}

doca_error_t doca_rdma_task_write_allocate_init(struct doca_rdma *rdma, struct doca_rdma_connection *connection, const struct doca_buf *from, struct doca_buf *to, union doca_data data, struct doca_rdma_task_write **out)
{
	require_own(rdma, connection), require_local(from);
	return new_task(&rdma->ctx, &rdma->write, (struct doca_task){.data = data, .source = (struct doca_buf *)from, .destination = to}, out);
}
