/* SPDX-License-Identifier: MIT */
/* An intrusive, circular, doubly linked list. */
#ifndef CORE_LIST_H
#define CORE_LIST_H

#include "core/util.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *head)
{
	head->next = head->prev = head;
}

static inline bool list_empty(const struct list *head)
{
	return head->next == head;
}

/* Inserts @link after @after, which may be the head. */
static inline void list_add(struct list *link, struct list *after)
{
	link->prev = after;
	link->next = after->next;
	after->next->prev = link;
	after->next = link;
}

static inline void list_add_tail(struct list *link, struct list *head)
{
	list_add(link, head->prev);
}

/* Leaves @link empty, so a second call does nothing. */
static inline void list_del(struct list *link)
{
	link->prev->next = link->next;
	link->next->prev = link->prev;
	list_init(link);
}

/* Removes and returns the first entry. The list must not be empty. */
static inline struct list *list_shift(struct list *head)
{
	struct list *link = head->next;

	head->next = link->next;
	head->next->prev = head;
	list_init(link);
	return link;
}

static inline void list_move_all(struct list *from, struct list *to)
{
	while (!list_empty(from))
		list_add_tail(list_shift(from), to);
}

#define list_first(head, type, member) container_of((head)->next, type, member)
#define list_pop(head, type, member) \
	(list_empty(head) ? NULL : container_of(list_shift(head), type, member))

#define list_for_each_entry(pos, head, member)                                           \
	for (struct list *at_ = (head)->next;                                            \
	     at_ != (head) && ((pos) = container_of(at_, typeof(*(pos)), member), true); \
	     at_ = at_->next)

#endif /* CORE_LIST_H */
