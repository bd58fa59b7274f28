// SPDX-License-Identifier: MIT
/* A device entry's memory in this process, and the storage that it backs. */
#include <string.h>
#include <unistd.h>

#include "io/io.h"
#include "pool/reclaim.h"
#include "shared/shared.h"
#include "storage/id.h"
#include "storage/subrange.h"

struct device_entry {
	struct mapped_range range;
	struct device *device;
	void *addr; /* of its reservation, or NULL */
	size_t size, data_size;
	uint64_t handle;
	bool has_handle, mapped;
	int received; /* the descriptor that it was imported from, or -1 */
	struct holder *holder;
};

void shared_device_destroy(struct device_entry *entry)
{
	struct device *device;

	if (!entry)
		return;
	device = entry->device;
	shared_holder_stop(entry->holder);
	if (entry->received >= 0)
		close(entry->received);
	if (entry->mapped)
		device->memory->unmap(device, entry->addr, entry->size);
	if (entry->has_handle)
		device->memory->release_physical(device, entry->handle);
	if (entry->addr)
		device->memory->unreserve(device, entry->addr, entry->size);
	free(entry);
}

static int new_entry(struct shared_request *r, const struct shared_table *table)
{
	struct device *device = r->gmm->device;

	r->device = malloc(sizeof(*r->device));
	if (!r->device)
		return no_memory();
	*r->device = (struct device_entry){ .device = device,
					    .size = align_up(table->data_size, device->granule),
					    .data_size = table->data_size,
					    .received = -1 };
	return 0;
}

static int map_memory(struct device_entry *entry, bool writable)
{
	struct device *device = entry->device;
	int ret = device->memory->reserve(device, NULL, entry->size, &entry->addr) ?:
			  device->memory->map(device, entry->addr, entry->size, entry->handle,
					      writable);

	entry->mapped = !ret;
	return ret;
}

int shared_device_create(struct shared_request *r, char **data)
{
	struct device *device = r->gmm->device;
	int ret = new_entry(r, r->tmp.table);
	struct device_entry *entry = r->device;

	if (ret)
		return ret;
	ret = with_reclaim(r->gmm, GMM_DEVICE, entry->size,
			   device->memory->create_physical(device, entry->size, PHYSICAL_EXPORTABLE,
							   &entry->handle));
	entry->has_handle = !ret;
	if (!ret)
		ret = map_memory(entry, true);
	*data = entry->addr;
	return ret;
}

int shared_device_seal(struct shared_request *r)
{
	const struct shared_table *table = r->tmp.table;
	struct device_entry *entry = r->device;
	struct device *device = entry->device;
	int fd, ret = io_write(r->tmp.fd, table, table->size, 0) ?:
			      io_write(r->tmp.fd, device->uuid, DEVICE_NAME_SIZE,
				       table->data_start);

	if (!ret)
		ret = device->memory->protect(device, entry->addr, entry->size) ?:
			      device->memory->export_physical(device, entry->handle, &fd);
	if (ret)
		return ret;
	return shared_holder_start(&r->dir, r->entry_name, &r->tmp, fd, true, &entry->holder);
}

int shared_device_name(const struct shared_file *file, const struct shared_table *head,
		       char name[DEVICE_NAME_SIZE])
{
	if (io_read(file->fd, name, DEVICE_NAME_SIZE, head->data_start) ||
	    !memchr(name, 0, DEVICE_NAME_SIZE))
		return fail(-EBADMSG, "the entry is damaged");
	return 0;
}

static int import(void *arg, int fd)
{
	struct device_entry *entry = arg;
	int ret = entry->device->memory->import_physical(entry->device, fd, &entry->handle);

	entry->has_handle = !ret;
	entry->received = ret ? -1 : fd;
	return ret;
}

/*
 * A descriptor is not known to outlive the process that exported it, nor an import to be
 * exportable. So a holder passes on its own export where it can, and else what it received.
 */
static int hold_import(struct shared_request *r, const struct shared_file *file)
{
	struct device_entry *entry = r->device;
	int fd;

	if (entry->device->memory->export_physical(entry->device, entry->handle, &fd))
		fd = entry->received;
	else
		close(entry->received);
	entry->received = -1;
	return shared_holder_start(&r->dir, r->entry_name, file, fd, false, &entry->holder);
}

int shared_device_import(struct shared_request *r, const struct shared_file *file)
{
	struct backoff backoff = { 0, shared_progress, r, 0, 1 };
	char name[DEVICE_NAME_SIZE];
	int ret = shared_device_name(file, file->table, name);

	if (!ret)
		ret = strcmp(name, r->gmm->device->uuid) != 0 ? -ENOENT : new_entry(r, file->table);
	if (!ret)
		ret = shared_holders_ask(r->dir.fd, file->stat.st_ino, &backoff, import, r->device);
	if (!ret)
		ret = map_memory(r->device, false) ?: hold_import(r, file);
	if (ret) {
		shared_device_destroy(r->device);
		r->device = NULL;
	}
	return ret;
}

static void close_storage(struct storage *s)
{
	shared_device_destroy(container_of(s->mapped, struct device_entry, range));
}

static void release(struct storage *s)
{
	close_storage(s);
	id_free_slot(s);
}

static int revalidate(struct storage *s, uint64_t *handle)
{
	return STALE_NONE;
}

static enum memory_kind memory(struct storage *s)
{
	return MEMORY_DEVICE;
}

static enum gmm_guarantee guarantee(struct storage *s)
{
	return GMM_OWNED;
}

static const struct backing_ops device_entry_ops = {
	.release = release,
	.revalidate = revalidate,
	.version = storage_owner_version,
	.written = storage_owner_written,
	.memory = memory,
	.is_shared = storage_owner_is_shared,
	.guarantee = guarantee,
	.unlink = subrange_unlink_mapped,
	.close = close_storage,
	.owned = true,
};

int shared_device_publish(struct shared_request *r, gmm_id *id, const struct holder **holder)
{
	struct storage_labels labels;
	struct storage *s;
	int ret = storage_labels_init(&labels, "shared cache", r->source);

	if (ret)
		return ret;
	ret = id_alloc_slot(&s);
	if (!ret) {
		s->mapped = &r->device->range;
		s->addr = r->device->addr;
		s->size = r->device->data_size;
		s->place = GMM_DEVICE;
		s->adopt_flags = GMM_ADOPT_READONLY;
		s->backing = &device_entry_ops;
		store_release(&s->handle, 0);
		*holder = r->device->holder;
		*id = subrange_publish_mapped(r->gmm, s, &labels);
		r->device = NULL;
	}
	storage_labels_release(&labels);
	return ret;
}
