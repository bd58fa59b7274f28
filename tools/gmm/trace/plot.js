// SPDX-License-Identifier: MIT
// Draws what plot.c has put in the page. The trace's text only ever becomes text nodes.
"use strict";

const $ = id => document.getElementById(id);
const trace = JSON.parse($("trace").textContent);
const MARGIN = { left: 72, right: 12, top: 20, bottom: 24 };
const COLOURS = 8; // --c0 and so on
const HIT_RADIUS = 3; // how near to a storage, in pixels, the pointer must be

let device; // the device being shown
let view; // moments from x0 to x1, and the arena's bytes from y0 to y1

function element(tag, ...children) {
	const made = document.createElement(tag);

	made.append(...children);
	return made;
}

const count = n => n.toLocaleString("en");
const clamp = (n, low, high) => Math.min(Math.max(n, low), high);
const paint = name => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const lifetime = s => `${count(s.first)} to ${count(s.last)}`;

// Formats a size. With a step, it has enough digits to tell neighbouring ticks apart.
function size(bytes, step) {
	const power = clamp(Math.floor(Math.log2(bytes) / 10), 0, 6), unit = 1024 ** power;
	const digits = step ? clamp(Math.ceil(Math.log10(unit / step)) + 2, 0, 12) : 2;

	return `${+(bytes / unit).toFixed(digits)} ${power ? "KMGTPE"[power - 1] + "i" : ""}B`;
}

function unpack([first, last, offset, bytes, creator, firstUser, lastUser, id, idInFile]) {
	const names = trace.names;

	// In a recording every creator is gmm::alloc, so the first user is more informative.
	if (names[creator] === "gmm::alloc")
		creator = firstUser;
	return { first, last, offset, bytes, id, idInFile, creator: names[creator] ?? "(not in the trace)",
		 firstUser: names[firstUser], lastUser: names[lastUser] };
}

// The creators that cover most of the arena get a colour each.
function colour(d) {
	const areas = new Map();

	for (const s of d.storages)
		areas.set(s.creator, (areas.get(s.creator) ?? 0) + s.bytes * (s.last + 1 - s.first));
	const ranked = [...areas.keys()].sort((a, b) => areas.get(b) - areas.get(a));

	d.colours = new Map(ranked.slice(0, COLOURS).map((name, i) => [name, `c${i}`]));
	d.others = ranked.length - d.colours.size;
	d.byColour = new Map(["other", ...d.colours.values()].map(name => [name, []]));
	for (const s of d.storages)
		d.byColour.get(s.colour = d.colours.get(s.creator) ?? "other").push(s);
}

function prepare(d) {
	d.storages = d.storages.map(unpack);
	d.live = new Float64Array(trace.moments + 1);
	for (const s of d.storages) {
		d.live[s.first] += s.bytes;
		d.live[s.last + 1] -= s.bytes;
	}
	for (let i = 1; i < d.live.length; i++)
		d.live[i] += d.live[i - 1];
	colour(d);
}

// Two canvases, so that the pointer's marks never redraw the storages.
class Chart {
	constructor(id, range, draw, hover) {
		Object.assign(this, { box: $(id), range, draw, hover });
		[this.base, this.marks] = [0, 1].map(
			() => this.box.appendChild(element("canvas")).getContext("2d"));
		this.box.onpointerdown = event => {
			if (event.button)
				return;
			this.anchor = this.pointer(event);
			this.box.setPointerCapture(event.pointerId);
		};
		this.box.onpointermove = event => this.move(event);
		this.box.onpointerup = event => this.release(event);
		this.box.onpointerleave = this.box.onpointercancel = () => {
			this.anchor = null;
			unmark();
		};
		this.box.ondblclick = showAll;
	}

	x(moment) { return (moment - view.x0) / (view.x1 - view.x0) * this.width; }
	y(bytes) { return (this.high - bytes) / (this.high - this.low) * this.height; }
	moment(x) { return view.x0 + x / this.width * (view.x1 - view.x0); }
	bytes(y) { return this.high - y / this.height * (this.high - this.low); }

	pointer(event) {
		const box = this.box.getBoundingClientRect();

		return { x: clamp(event.clientX - box.left - MARGIN.left, 0, this.width),
			 y: clamp(event.clientY - box.top - MARGIN.top, 0, this.height) };
	}

	move(event) {
		const at = this.pointer(event), from = this.anchor;

		unmark();
		if (!from)
			return showTip(event, this.hover(this, at));
		const [top, bottom] = this === arena ? [from.y, at.y] : [0, this.height];

		this.marks.fillStyle = paint("ink");
		this.marks.globalAlpha = 0.25;
		this.marks.fillRect(from.x, top, at.x - from.x, bottom - top);
		this.marks.globalAlpha = 1;
	}

	release(event) {
		const at = this.pointer(event), from = this.anchor;
		const next = { ...view };

		this.anchor = null;
		if (!from)
			return;
		if (Math.abs(at.x - from.x) > HIT_RADIUS) {
			next.x0 = Math.floor(this.moment(Math.min(at.x, from.x)));
			next.x1 = Math.ceil(this.moment(Math.max(at.x, from.x)));
		}
		if (this === arena && Math.abs(at.y - from.y) > HIT_RADIUS) {
			next.y0 = Math.floor(this.bytes(Math.max(at.y, from.y)));
			next.y1 = Math.ceil(this.bytes(Math.min(at.y, from.y)));
		}
		zoom(next);
		this.move(event);
	}

	drawAxes(ctx) {
		const up = 2 ** Math.max(0, Math.ceil(Math.log2((this.high - this.low) * 32 / this.height)));
		const least = Math.max(1, (view.x1 - view.x0) * 90 / this.width);
		const across = [1, 2, 5, 10].map(n => n * 10 ** Math.floor(Math.log10(least)))
			.find(step => step >= least);

		ctx.textAlign = "right";
		for (let at = Math.ceil(this.low / up) * up; at <= this.high; at += up) {
			ctx.fillStyle = paint("rule");
			ctx.fillRect(0, Math.round(this.y(at)), this.width, 1);
			ctx.fillStyle = paint("dim");
			ctx.fillText(size(at, up), -8, this.y(at) + 4, MARGIN.left - 8);
		}
		ctx.textAlign = "center";
		for (let at = Math.ceil(view.x0 / across) * across; at < view.x1; at += across) {
			const x = Math.round(this.x(at + 0.5));

			ctx.fillRect(x, this.height, 1, 4);
			if (x < this.width - 16)
				ctx.fillText(count(at), x, this.height + 17);
		}
	}

	rule(ctx, moment, dashes = []) {
		const x = Math.round(this.x(moment + 0.5)) + 0.5;

		ctx.strokeStyle = paint("ink");
		ctx.lineWidth = 1;
		ctx.setLineDash(dashes);
		ctx.beginPath();
		ctx.moveTo(x, 0);
		ctx.lineTo(x, this.height);
		ctx.stroke();
	}

	redraw() {
		const { clientWidth, clientHeight } = this.box, ctx = this.base;

		this.width = Math.max(1, clientWidth - MARGIN.left - MARGIN.right);
		this.height = clientHeight - MARGIN.top - MARGIN.bottom;
		[this.low, this.high] = this.range();
		for (const layer of [ctx, this.marks]) {
			layer.canvas.width = clientWidth * devicePixelRatio;
			layer.canvas.height = clientHeight * devicePixelRatio;
			layer.scale(devicePixelRatio, devicePixelRatio);
			layer.translate(MARGIN.left, MARGIN.top);
		}
		ctx.font = "12px system-ui, sans-serif";
		this.drawAxes(ctx);
		if (this === live)
			labelPeak(this, ctx);
		for (const layer of [ctx, this.marks]) {
			layer.rect(0, 0, this.width, this.height);
			layer.clip();
		}
		this.draw(this, ctx);
		this.rule(ctx, device.peakMoment, [3, 3]);
	}
}

function labelPeak(chart, ctx) {
	const text = `peak ${size(device.peak)}`, half = ctx.measureText(text).width / 2;
	const x = chart.x(device.peakMoment + 0.5);

	ctx.fillStyle = paint("ink");
	if (x >= 0 && x <= chart.width)
		ctx.fillText(text, clamp(x, half, chart.width - half), -6);
}

// The moment with the most live bytes under a column of pixels, so that no spike is lost.
function momentAt(chart, x) {
	let best = Math.min(Math.floor(chart.moment(x)), view.x1 - 1);

	for (let i = best + 1; i < Math.min(Math.floor(chart.moment(x + 1)), view.x1); i++)
		if (device.live[i] > device.live[best])
			best = i;
	return best;
}

function drawLive(chart, ctx) {
	ctx.beginPath();
	ctx.moveTo(-2, chart.height + 2);
	for (let x = 0; x <= chart.width; x++) {
		const y = chart.y(device.live[momentAt(chart, x)]);

		ctx.lineTo(x ? x : -2, y);
		ctx.lineTo(x + 1, y);
	}
	ctx.lineTo(chart.width + 1, chart.height + 2);
	ctx.fillStyle = ctx.strokeStyle = paint("dim");
	ctx.stroke();
	ctx.globalAlpha = 0.25;
	ctx.fill();
	ctx.globalAlpha = 1;
}

const visible = s => s.last >= view.x0 && s.first < view.x1 &&
	s.offset + s.bytes > view.y0 && s.offset < view.y1;

// Large boxes leave a gap to their neighbours, and small ones still leave a mark.
function boxOf(chart, s) {
	const side = length => length > 3 ? length - 0.75 : Math.max(length, 0.4);
	const x = Math.max(chart.x(s.first), -4), y = Math.max(chart.y(s.offset + s.bytes), -4);

	return [x, y, side(Math.min(chart.x(s.last + 1), chart.width + 4) - x),
		side(Math.min(chart.y(s.offset), chart.height + 4) - y)];
}

function drawArena(chart, ctx) {
	for (const [name, storages] of device.byColour) {
		ctx.fillStyle = paint(name);
		for (const s of storages)
			if (visible(s))
				ctx.fillRect(...boxOf(chart, s));
	}
}

function swatch(name) {
	const made = element("i");

	made.style.background = `var(--${name})`;
	return made;
}

const facts = rows => element("dl", ...Object.entries(rows).flatMap(
	([key, value]) => [element("dt", key), element("dd", value)]));

function hoverLive(chart, at) {
	const moment = momentAt(chart, Math.floor(at.x));
	const alive = device.storages.filter(s => s.first <= moment && moment <= s.last);

	for (const each of charts)
		each.rule(each.marks, moment);
	return [element("b", `${size(device.live[moment])} live`),
		facts({ Moment: count(moment), Storages: count(alive.length),
			...alive.length && { "Newest from": alive.at(-1).creator } })];
}

function nearest(chart, at) {
	let best = null, least = HIT_RADIUS;

	for (const s of device.storages) {
		const distance = Math.max(chart.x(s.first) - at.x, at.x - chart.x(s.last + 1),
					  chart.y(s.offset + s.bytes) - at.y, at.y - chart.y(s.offset));

		if (distance < least && visible(s))
			[best, least] = [s, distance];
	}
	return best;
}

function hoverArena(chart, at) {
	const s = nearest(chart, at);

	if (!s)
		return null;
	chart.marks.strokeStyle = paint("ink");
	chart.marks.lineWidth = 2;
	chart.marks.strokeRect(...boxOf(chart, s));
	for (const moment of [s.first, s.last])
		live.rule(live.marks, moment);
	return [swatch(s.colour), element("b", s.creator), facts({
		Size: s.bytes < 1024 ? size(s.bytes) : `${size(s.bytes)} (${count(s.bytes)} bytes)`,
		Moments: lifetime(s), "First used by": s.firstUser, "Last used by": s.lastUser,
		Offset: count(s.offset),
		Storage: s.id === s.idInFile ? s.id : `${s.id} (${s.idInFile} in the file)`,
	})];
}

function showTip({ clientX: x, clientY: y }, content) {
	const tip = $("tip"), page = document.documentElement;
	const beside = (at, length, room) =>
		`${at + 16 + length < room ? at + 16 : Math.max(0, at - 16 - length)}px`;

	if (!content)
		return;
	tip.replaceChildren(...content);
	tip.hidden = false;
	tip.style.left = beside(x, tip.offsetWidth, page.clientWidth);
	tip.style.top = beside(y, tip.offsetHeight, page.clientHeight);
}

function unmark() {
	$("tip").hidden = true;
	for (const chart of charts)
		chart.marks.clearRect(0, 0, chart.width, chart.height);
}

const live = new Chart("live", () => [0, device.peak * 1.02], drawLive, hoverLive);
const arena = new Chart("arena", () => [view.y0, view.y1], drawArena, hoverArena);
const charts = [live, arena];
const whole = () => ({ x0: 0, x1: trace.moments, y0: 0, y1: device.planned });

function zoom(to) {
	view = to;
	$("reset").hidden = Object.entries(whole()).every(([key, value]) => view[key] === value);
	for (const chart of charts)
		chart.redraw();
}

function showAll() {
	zoom(whole());
}

function fillTiles(d, atPeak) {
	const tile = (what, value, note) =>
		element("div", element("small", what), element("b", value), element("small", note));

	$("tiles").replaceChildren(
		tile("Resident peak", size(d.resident),
		     d.phase ? `in the ${d.phase} phase` : "all that the program holds"),
		tile("Live peak", size(d.peak),
		     `${count(atPeak.length)} live at moment ${count(d.peakMoment)}`),
		tile("Planned arena", size(d.planned),
		     `${(100 * (d.planned / d.peak - 1)).toFixed(1)}% over the peak`),
		tile("Storages", count(d.storages.length), `ids in the file: ${count(d.ids)}`),
		tile("Peak by the file's ids", size(d.believed),
		     `${(d.believed / d.peak).toFixed(2)} times the live peak`));
}

function show(d) {
	if (!d.live)
		prepare(d);
	device = d;
	const atPeak = d.storages.filter(s => s.first <= d.peakMoment && d.peakMoment <= s.last);
	const keys = [...d.colours, ...d.others ? [[`${count(d.others)} more`, "other"]] : []];

	for (const each of trace.devices)
		each.button.setAttribute("aria-pressed", each === d);
	fillTiles(d, atPeak);
	$("legend").replaceChildren(
		...keys.map(([text, name]) => element("span", swatch(name), text)));
	$("largest").replaceChildren(...atPeak.sort((a, b) => b.bytes - a.bytes).slice(0, 10).map(
		s => element("tr", element("td", size(s.bytes)), element("td", swatch(s.colour), s.creator),
			     ...[s.firstUser, s.lastUser, lifetime(s), s.id].map(
				text => element("td", text)))));
	showAll();
}

document.title = $("file").textContent = trace.file;
$("summary").textContent = `${count(trace.nodes)} nodes, ` +
	(trace.devices.length ? `${count(trace.moments)} moments` : "and no storage to show");
for (const warning of trace.warnings)
	$("warnings").append(element("p", warning));
for (const d of trace.devices) {
	d.button = $("devices").appendChild(
		element("button", `${d.name} \u00b7 ${size(d.resident)}`));
	d.button.onclick = () => show(d);
}
if (trace.devices.length) {
	$("main").hidden = false;
	$("reset").onclick = showAll;
	onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => zoom(view);
	show(trace.devices.reduce((a, b) => b.peak > a.peak ? b : a));
}
