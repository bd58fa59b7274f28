// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/gmm. uapi/linux/gmm.h is the contract; this file checks what comes in.
 *
 *	context.c	one open, and its background work
 *	range.c		the state machine
 *	pin.c		pinning, accounting, and comparing pages
 *	table.c		the memory that the process maps
 *	observer.c	who may see which context
 *	netlink.c	totals and dumps
 *	events.c	stale events
 */
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/nospec.h>
#include <linux/poll.h>
#include <linux/seq_file.h>
#include <linux/uaccess.h>

#include "context.h"
#include "netlink.h"
#include "observer.h"
#include "range.h"

/* Not PAGE_SIZE, so that every machine accepts the same structs. */
#define GMM_IOC_MAX_SIZE 4096

union gmm_cmd {
	struct gmm_ioc_info info;
	struct gmm_ioc_track track;
	struct gmm_ioc_revalidate revalidate;
	struct gmm_ioc_untrack untrack;
	struct gmm_ioc_relabel relabel;
};

static int gmm_ioctl_info(struct gmm_context *ctx, union gmm_cmd *cmd)
{
	/* There is only one so far, so it is the answer whichever the caller speaks. */
	cmd->info.abi = GMM_ABI_VERSION;
	gmm_table_describe(&cmd->info);
	return 0;
}

static int gmm_ioctl_track(struct gmm_context *ctx, union gmm_cmd *cmd)
{
	struct gmm_ioc_track *track = &cmd->track;
	unsigned long addr = untagged_addr(track->addr);
	unsigned long end;

	if ((track->flags & ~GMM_TRACK_WATCH) || track->reserved)
		return -EOPNOTSUPP;
	if (!track->length || check_add_overflow(addr, (unsigned long)track->length, &end) ||
	    !memchr(track->label, '\0', sizeof(track->label)))
		return -EINVAL;
	if (end > TASK_SIZE_MAX)
		return -EFAULT;

	return gmm_range_track(ctx, (struct gmm_span){ addr & PAGE_MASK, PAGE_ALIGN(end) }, track);
}

static void gmm_ioctl_track_undo(struct gmm_context *ctx, union gmm_cmd *cmd)
{
	gmm_range_untrack(ctx, cmd->track.handle);
}

static int gmm_ioctl_revalidate(struct gmm_context *ctx, union gmm_cmd *cmd)
{
	int verdict = gmm_range_revalidate(ctx, &cmd->revalidate.handle);

	if (verdict < 0)
		return verdict;
	cmd->revalidate.verdict = verdict;
	return 0;
}

static int gmm_ioctl_untrack(struct gmm_context *ctx, union gmm_cmd *cmd)
{
	if (cmd->untrack.reserved)
		return -EOPNOTSUPP;
	return gmm_range_untrack(ctx, cmd->untrack.handle);
}

static int gmm_ioctl_relabel(struct gmm_context *ctx, union gmm_cmd *cmd)
{
	struct gmm_ioc_relabel *relabel = &cmd->relabel;

	if (relabel->reserved)
		return -EOPNOTSUPP;
	if (!memchr(relabel->label, '\0', sizeof(relabel->label)))
		return -EINVAL;
	return gmm_range_relabel(ctx, relabel->handle, relabel->label);
}

/**
 * struct gmm_ioctl - one command
 * @execute: Does it
 * @undo: Takes it back if the reply cannot be written; optional
 * @size: Of the struct that this module knows
 * @min_size: Of the struct's first version
 * @replies: The struct has outputs
 */
struct gmm_ioctl {
	int (*execute)(struct gmm_context *ctx, union gmm_cmd *cmd);
	void (*undo)(struct gmm_context *ctx, union gmm_cmd *cmd);
	u32 size;
	u32 min_size;
	bool replies;
};

#define GMM_IOCTL(number, name, last, ...)                                                \
	[(number)-GMM_IOC_INFO] = { .execute = gmm_ioctl_##name,                          \
				    .size = sizeof(struct gmm_ioc_##name),                \
				    .min_size = offsetofend(struct gmm_ioc_##name, last), \
				    __VA_ARGS__ }

static const struct gmm_ioctl gmm_ioctls[] = {
	GMM_IOCTL(GMM_IOC_INFO, info, slots_offset, .replies = true),
	GMM_IOCTL(GMM_IOC_TRACK, track, reserved, .replies = true, .undo = gmm_ioctl_track_undo),
	GMM_IOCTL(GMM_IOC_REVALIDATE, revalidate, handle, .replies = true),
	GMM_IOCTL(GMM_IOC_UNTRACK, untrack, handle),
	GMM_IOCTL(GMM_IOC_RELABEL, relabel, label),
};

/* Returns NULL if the fd has come to the caller by fork, exec or being passed on. */
static struct gmm_context *gmm_own_context(struct file *file)
{
	struct gmm_context *ctx = file->private_data;

	return ctx->mm == current->mm ? ctx : NULL;
}

static long gmm_fops_ioctl(struct file *file, unsigned int number, unsigned long arg)
{
	struct gmm_context *ctx = gmm_own_context(file);
	unsigned int index = number - GMM_IOC_INFO;
	u32 __user *user = (u32 __user *)arg;
	const struct gmm_ioctl *op;
	union gmm_cmd cmd;
	u32 size;
	int ret;

	if (index >= ARRAY_SIZE(gmm_ioctls))
		return -ENOTTY;
	op = &gmm_ioctls[array_index_nospec(index, ARRAY_SIZE(gmm_ioctls))];
	if (!ctx)
		return -EPERM;

	if (get_user(size, user))
		return -EFAULT;
	if (size < op->min_size || size > GMM_IOC_MAX_SIZE)
		return -EINVAL;
	ret = copy_struct_from_user(&cmd, op->size, user, size);
	if (ret)
		return ret;

	ret = op->execute(ctx, &cmd);
	if (ret || !op->replies)
		return ret;
	if (copy_to_user(user, &cmd, min(size, op->size))) {
		if (op->undo)
			op->undo(ctx, &cmd);
		return -EFAULT;
	}
	return 0;
}

static int gmm_fops_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct gmm_context *ctx = gmm_own_context(file);

	return ctx ? gmm_table_mmap(&ctx->table, vma) : -EPERM;
}

static ssize_t gmm_fops_read(struct file *file, char __user *buf, size_t count, loff_t *pos)
{
	struct gmm_context *ctx = gmm_own_context(file);
	u64 epoch;

	if (!ctx)
		return -EPERM;
	if (count < sizeof(epoch))
		return -EINVAL;

	epoch = gmm_table_epoch(&ctx->table);
	if (copy_to_user(buf, &epoch, sizeof(epoch)))
		return -EFAULT;
	WRITE_ONCE(ctx->epoch_read, epoch);
	return sizeof(epoch);
}

static __poll_t gmm_fops_poll(struct file *file, poll_table *wait)
{
	struct gmm_context *ctx = gmm_own_context(file);

	if (!ctx)
		return EPOLLERR;

	poll_wait(file, &ctx->table.wait, wait);
	if (gmm_table_epoch(&ctx->table) == READ_ONCE(ctx->epoch_read))
		return 0;
	return EPOLLIN | EPOLLRDNORM;
}

/* Being allowed to inspect the fd's holder says nothing about its opener. */
static bool gmm_fdinfo_is_visible(struct seq_file *m, struct file *file)
{
	struct gmm_observer observer;
	bool visible;

	if (gmm_own_context(file))
		return true;
	gmm_observer_init_file(&observer, m->file);
	visible = gmm_observer_sees(&observer, file->private_data);
	gmm_observer_destroy(&observer);
	return visible;
}

static void gmm_fops_show_fdinfo(struct seq_file *m, struct file *file)
{
	struct gmm_context *ctx = file->private_data;
	struct gmm_stats stats = gmm_context_stats(ctx);

	if (!gmm_fdinfo_is_visible(m, file))
		return;
	seq_printf(m, "gmm-context:\t%u\n", ctx->id);
	seq_printf(m, "gmm-epoch:\t%llu\n", gmm_table_epoch(&ctx->table));
	seq_printf(m, "gmm-ranges:\t%llu\n", stats.ranges);
	seq_printf(m, "gmm-pinned-bytes:\t%llu\n", stats.pinned_bytes);
	seq_printf(m, "gmm-watched-bytes:\t%llu\n", stats.watched_bytes);
	seq_printf(m, "gmm-revalidations:\t%llu\n", stats.revalidations);
	seq_printf(m, "gmm-stale-unmap:\t%llu\n", stats.stale_unmap);
	seq_printf(m, "gmm-stale-replace:\t%llu\n", stats.stale_replace);
}

static int gmm_fops_open(struct inode *inode, struct file *file)
{
	struct gmm_context *ctx = gmm_context_create();

	if (IS_ERR(ctx))
		return PTR_ERR(ctx);
	file->private_data = ctx;
	return stream_open(inode, file);
}

static int gmm_fops_release(struct inode *inode, struct file *file)
{
	gmm_context_destroy(file->private_data);
	return 0;
}

static const struct file_operations gmm_fops = {
	.owner = THIS_MODULE,
	.open = gmm_fops_open,
	.release = gmm_fops_release,
	.unlocked_ioctl = gmm_fops_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = gmm_fops_mmap,
	.read = gmm_fops_read,
	.poll = gmm_fops_poll,
	.show_fdinfo = gmm_fops_show_fdinfo,
};

static struct miscdevice gmm_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "gmm",
	.fops = &gmm_fops,
	.mode = 0666,
};

static int __init gmm_init(void)
{
	int ret;

	ret = gmm_contexts_init();
	if (ret)
		return ret;
	ret = gmm_netlink_init();
	if (ret)
		goto err_contexts;
	ret = misc_register(&gmm_device);
	if (ret)
		goto err_netlink;
	return 0;

err_netlink:
	gmm_netlink_exit();
err_contexts:
	gmm_contexts_exit();
	return ret;
}

static void __exit gmm_exit(void)
{
	misc_deregister(&gmm_device);
	gmm_netlink_exit();
	gmm_contexts_exit();
}

module_init(gmm_init);
module_exit(gmm_exit);

MODULE_DESCRIPTION("Tells a process whether an address still maps the same pages");
MODULE_LICENSE("GPL");
MODULE_VERSION("1.1.0");
