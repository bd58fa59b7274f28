# SPDX-License-Identifier: GPL-2.0
"""usage: bindings_client.py SCENARIO IMAGE

Runs one scenario through cuda-bindings, and prints the names of the calls that succeeded. It checks
results as well as codes: a struct that the two sides lay out differently produces wrong bytes.
"""

import ctypes
import mmap
import sys
from pathlib import Path

from cuda.bindings import driver
from cuda.bindings.driver import CUpointer_attribute as Pointer
from cuda.bindings.driver import CUresult

MIB = 1 << 20
DIMENSIONS = [f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"]
reached = set()


class Checked:
    """cu.MemAlloc(size) calls cuMemAlloc, asserts success and returns the results."""

    def __getattr__(self, name):
        def call(*args):
            result, *values = getattr(driver, f"cu{name}")(*args)
            assert result == CUresult.CUDA_SUCCESS, f"cu{name}: {result!r}"
            reached.add(f"cu{name}")
            return values[0] if len(values) == 1 else tuple(values)

        return call


cu = Checked()


class StoreArgs(ctypes.Structure):
    _fields_ = [("to", ctypes.c_uint64), ("ns", ctypes.c_uint64), ("value", ctypes.c_uint8)]


def filled(struct, **fields):
    made = struct()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def start(device=0):
    context = cu.DevicePrimaryCtxRetain(cu.DeviceGet(device))
    cu.CtxPushCurrent(context)
    return context, cu.StreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)


def read(address, size):
    data = bytearray(size)
    cu.MemcpyDtoH(data, address, size)
    return data


def zeros(size):
    address = int(cu.MemAlloc(size))
    cu.MemsetD8(address, 0, size)
    cu.CtxSynchronize()
    return address


def store_kernel():
    module = cu.ModuleLoadData(Path(sys.argv[2]).read_bytes())
    return module, cu.ModuleGetFunction(module, b"conformance_store")


def store_params(to, value, count):
    return (count, StoreArgs(to, 0, value)), (ctypes.c_uint64, None)


def host_function(calls):
    """Returns the callback, which the caller must keep, and its address."""
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
    return callback, ctypes.cast(callback, ctypes.c_void_p).value


def scenario_driver():
    assert cu.DriverGetVersion() == 13000
    assert cu.GetErrorName(CUresult.CUDA_ERROR_NOT_READY) == b"CUDA_ERROR_NOT_READY"
    assert b"memory" in cu.GetErrorString(CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    entry, status = cu.GetProcAddress(b"cuMemAlloc", 3020, 0)
    assert status == driver.CUdriverProcAddressQueryResult.CU_GET_PROC_ADDRESS_SUCCESS
    assert entry == ctypes.cast(ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2, ctypes.c_void_p).value


def scenario_devices():
    assert cu.DeviceGetCount() == 2
    device = cu.DeviceGet(1)
    assert cu.DeviceGetName(64, device).startswith(b"CUDA test double\0")
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    assert cu.DeviceGetAttribute(major, device) == 9
    assert cu.DeviceTotalMem(device) == 16 << 30
    assert cu.DeviceGetUuid(device).bytes == bytes([13, *[0] * 14, 1])


def scenario_contexts():
    first, second = start(0)[0], start(1)[0]
    assert int(cu.CtxGetDevice()) == 1 and int(cu.CtxGetDevice_v2(first)) == 0
    assert cu.CtxGetId(first) != cu.CtxGetId(second)
    assert int(cu.CtxPopCurrent()) == int(second)
    assert int(cu.CtxGetCurrent()) == int(first)
    cu.CtxSetCurrent(second)
    assert int(cu.CtxGetCurrent()) == int(second)
    cu.CtxSynchronize_v2(first)

    assert [cu.DevicePrimaryCtxGetState(device)[1] for device in (0, 1)] == [1, 1]
    cu.DevicePrimaryCtxRelease(0)
    cu.DevicePrimaryCtxReset(1)
    assert [cu.DevicePrimaryCtxGetState(device)[1] for device in (0, 1)] == [0, 0]


def scenario_device_memory():
    start(1)
    free, total = cu.MemGetInfo()
    size = (4 << 30) + 2 * MIB
    base = int(cu.MemAlloc(size))
    assert cu.MemGetInfo() == (free - size, total)
    assert tuple(map(int, cu.MemGetAddressRange(base + size - 1))) == (base, size)

    wanted = [
        Pointer.CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Pointer.CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        Pointer.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        Pointer.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        Pointer.CU_POINTER_ATTRIBUTE_MAPPED,
        Pointer.CU_POINTER_ATTRIBUTE_BUFFER_ID,
    ]
    values = [int(value) for value in cu.PointerGetAttributes(len(wanted), wanted, base + 5)]
    assert values[:-1] == [base, size, 1, driver.CUmemorytype.CU_MEMORYTYPE_DEVICE, 1]
    assert values == [int(cu.PointerGetAttribute(attribute, base)) for attribute in wanted]
    cu.MemFree(base)
    assert cu.MemGetInfo() == (free, total)


def scenario_copies():
    _, stream = start()
    a, b = zeros(16), zeros(16)
    cu.MemcpyHtoD(a, b"0123456789abcdef", 16)
    cu.MemcpyDtoD(b, a + 8, 8)
    assert read(b, 16) == b"89abcdef" + bytes(8)

    source, result = b"wxyz", bytearray(16)
    cu.MemsetD32Async(a, 0x34333231, 1, stream)
    cu.MemsetD16Async(a + 4, 0x4241, 2, stream)
    cu.MemsetD8Async(a + 8, ord("-"), 4, stream)
    cu.MemcpyHtoDAsync(a + 12, source, 4, stream)
    cu.MemcpyDtoDAsync(b, a, 10, stream)
    cu.MemcpyAsync(b + 10, a + 10, 6, stream)
    cu.MemcpyDtoHAsync(result, b, 16, stream)
    cu.StreamSynchronize(stream)
    assert result == b"1234ABAB----wxyz"


def scenario_host_memory():
    _, stream = start()
    function = store_kernel()[1]
    mapping = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    registered = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    cu.MemHostRegister(registered, len(mapping), driver.CU_MEMHOSTREGISTER_DEVICEMAP)
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    allocated = cu.MemHostAlloc(MIB, flags)
    assert cu.MemHostGetFlags(allocated) == flags

    for host in (registered, allocated):
        params = store_params(int(cu.MemHostGetDevicePointer(host, 0)), ord("k"), 3)
        cu.LaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, params, 0)
        cu.StreamSynchronize(stream)
        assert ctypes.string_at(host, 3) == b"kkk"
    cu.MemHostUnregister(registered)
    cu.MemFreeHost(allocated)


def scenario_virtual_memory():
    start(1)
    kind = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location = filled(driver.CUmemLocation, type=kind, id=1)
    pinned = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties = filled(driver.CUmemAllocationProp, type=pinned, location=location)
    minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    size = cu.MemGetAllocationGranularity(properties, minimum)
    assert size == 2 * MIB

    base = int(cu.MemAddressReserve(2 * size, size, 0, 0))
    handle = cu.MemCreate(size, properties, 0)
    for at in (base, base + size):
        cu.MemMap(at, size, 0, handle, 0)
    flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    cu.MemSetAccess(
        base, 2 * size, [filled(driver.CUmemAccessDesc, location=location, flags=flags)], 1
    )
    assert cu.MemGetAccess(location, base) == flags
    assert cu.PointerGetAttribute(Pointer.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, base) == 1
    cu.MemcpyHtoD(base, b"twice", 5)
    assert read(base + size, 5) == b"twice"

    assert int(cu.MemRetainAllocationHandle(base + 1)) == int(handle)
    for at in (base, base + size):
        cu.MemUnmap(at, size)
        cu.MemRelease(handle)
    cu.MemAddressFree(base, 2 * size)


def scenario_exports():
    start()
    kind = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    as_fd = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties = filled(
        driver.CUmemAllocationProp,
        type=driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED,
        location=filled(driver.CUmemLocation, type=kind, id=1),
        requestedHandleTypes=as_fd,
    )
    fd = cu.MemExportToShareableHandle(cu.MemCreate(2 * MIB, properties, 0), as_fd, 0)
    found = cu.MemGetAllocationPropertiesFromHandle(cu.MemImportFromShareableHandle(fd, as_fd))
    assert (found.location.id, found.requestedHandleTypes) == (1, as_fd)


def scenario_peers():
    far, _ = start(1)
    source = cu.MemAlloc(4)
    cu.MemcpyHtoD(source, b"peer", 4)
    cu.CtxSynchronize()
    near, stream = start(0)
    assert cu.DeviceCanAccessPeer(cu.DeviceGet(0), cu.DeviceGet(1))
    cu.CtxEnablePeerAccess(far, 0)
    target = cu.MemAlloc(4)
    cu.MemcpyPeerAsync(target, near, source, far, 4, stream)
    cu.StreamSynchronize(stream)
    assert read(target, 4) == b"peer"


def scenario_streams():
    context, stream = start()
    other, event, calls = cu.StreamCreate(0), cu.EventCreate(0), []
    assert [cu.StreamGetFlags(s) for s in (stream, other)] == [1, 0]
    assert cu.StreamGetId(stream) != cu.StreamGetId(other)
    assert int(cu.StreamGetCtx(stream)) == int(context)
    assert [int(handle) for handle in cu.StreamGetCtx_v2(stream)] == [int(context), 0]

    _callback, address = host_function(calls)
    cu.LaunchHostFunc(stream, driver.CUhostFn(address), 77)
    cu.EventRecord(event, stream)
    cu.StreamWaitEvent(other, event, 0)
    assert driver.cuStreamQuery(other) == (CUresult.CUDA_ERROR_NOT_READY,)
    cu.StreamSynchronize(other)
    assert calls == [77]
    cu.EventSynchronize(event)
    cu.EventQuery(event)
    cu.StreamQuery(stream)
    cu.EventDestroy(event)
    cu.StreamDestroy(other)


def scenario_kernels():
    _, stream = start()
    module, function = store_kernel()
    assert [cu.FuncGetParamInfo(function, i) for i in (0, 1)] == [(0, 8), (8, 24)]
    memory = zeros(8)
    cu.LaunchKernel(function, 2, 1, 1, 2, 1, 1, 0, stream, store_params(memory + 1, 9, 6), 0)
    cu.StreamSynchronize(stream)
    assert list(read(memory, 8)) == [0, 9, 9, 9, 9, 9, 9, 0]
    cu.ModuleUnload(module)


def replay(graph, stream):
    executable = cu.GraphInstantiate(graph, 0)
    cu.GraphLaunch(executable, stream)
    cu.StreamSynchronize(stream)
    cu.GraphExecDestroy(executable)
    cu.GraphDestroy(graph)


def scenario_graphs():
    context, stream = start()
    memory, calls = zeros(8), []
    result = ctypes.create_string_buffer(8)
    _callback, address = host_function(calls)
    graph = cu.GraphCreate(0)

    fill = filled(
        driver.CUDA_MEMSET_NODE_PARAMS, dst=memory, value=0x6261, elementSize=2, width=4, height=1
    )
    node = cu.GraphAddMemsetNode(graph, None, 0, fill, context)
    shape = dict.fromkeys(DIMENSIONS, 1)
    # The bindings keep only the arguments' addresses.
    params = store_params(memory + 4, ord("k"), 2)
    function = store_kernel()[1]
    kernel = filled(driver.CUDA_KERNEL_NODE_PARAMS, func=function, kernelParams=params, **shape)
    node = cu.GraphAddKernelNode(graph, [node], 1, kernel)
    copy = filled(
        driver.CUDA_MEMCPY3D,
        srcMemoryType=driver.CUmemorytype.CU_MEMORYTYPE_DEVICE,
        srcDevice=memory,
        srcXInBytes=2,
        dstMemoryType=driver.CUmemorytype.CU_MEMORYTYPE_HOST,
        dstHost=ctypes.addressof(result),
        dstXInBytes=1,
        WidthInBytes=5,
        Height=1,
        Depth=1,
    )
    node = cu.GraphAddMemcpyNode(graph, [node], 1, copy, context)
    host = filled(driver.CUDA_HOST_NODE_PARAMS, fn=address, userData=88)
    cu.GraphAddHostNode(graph, [node], 1, host)
    replay(graph, stream)
    assert (result.raw, calls) == (b"\0abkka\0\0", [88])


def scenario_updates():
    context, stream = start()
    memory, function = zeros(4), store_kernel()[1]
    shape = dict.fromkeys(DIMENSIONS, 1)

    def storing(offset):
        graph, params = cu.GraphCreate(0), store_params(memory + offset, 7, 1)
        kernel = filled(driver.CUDA_KERNEL_NODE_PARAMS, func=function, kernelParams=params, **shape)
        root = cu.GraphAddEmptyNode(graph, None, 0)
        return graph, root, cu.GraphAddKernelNode(graph, [root], 1, kernel)

    graph, root, node = storing(0)
    assert cu.GraphGetNodes(graph)[1] == 2
    assert {int(listed) for listed in cu.GraphGetNodes(graph, 2)[0]} == {int(root), int(node)}
    assert cu.GraphNodeGetType(root) == driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_EMPTY
    got = cu.GraphKernelNodeGetParams(node)
    assert (cu.FuncGetName(got.func), int(got.ctx)) == (b"conformance_store", int(context))

    executable = cu.GraphInstantiate(graph, 0)
    info = cu.GraphExecUpdate(executable, storing(2)[0])
    assert info.result == driver.CUgraphExecUpdateResult.CU_GRAPH_EXEC_UPDATE_SUCCESS
    refusal = driver.cuGraphExecUpdate(executable, cu.GraphCreate(0))[0]
    assert refusal == CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE
    cu.GraphLaunch(executable, stream)
    cu.StreamSynchronize(stream)
    assert list(read(memory, 4)) == [0, 0, 7, 0]


def scenario_capture():
    _, stream = start()
    memory = zeros(4)
    mode, status = driver.CUstreamCaptureMode, driver.CUstreamCaptureStatus
    before = cu.ThreadExchangeStreamCaptureMode(mode.CU_STREAM_CAPTURE_MODE_RELAXED)
    assert before == mode.CU_STREAM_CAPTURE_MODE_GLOBAL

    cu.StreamBeginCapture(stream, mode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    cu.MemsetD8Async(memory, 5, 3, stream)
    assert cu.StreamIsCapturing(stream) == status.CU_STREAM_CAPTURE_STATUS_ACTIVE
    active, _, growing, last, _, count = cu.StreamGetCaptureInfo(stream)
    graph = cu.StreamEndCapture(stream)
    assert (active, int(growing), count) == (status.CU_STREAM_CAPTURE_STATUS_ACTIVE, int(graph), 1)
    assert int(last[0]) == int(cu.GraphGetNodes(graph, 1)[0][0])
    assert cu.StreamIsCapturing(stream) == status.CU_STREAM_CAPTURE_STATUS_NONE
    assert read(memory, 4) == bytes(4)
    replay(graph, stream)
    assert list(read(memory, 4)) == [5, 5, 5, 0]


def scenario_libraries():
    start()
    path, name = sys.argv[2].encode(), b"conformance_store"
    image = Path(sys.argv[2]).read_bytes()
    shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    for module in (
        cu.ModuleLoad(path),
        cu.ModuleLoadFatBinary(image),
        cu.ModuleLoadDataEx(image, 1, [driver.CUjit_option.CU_JIT_MAX_REGISTERS], [32]),
    ):
        assert int(cu.FuncGetModule(cu.ModuleGetFunction(module, name))) == int(module)

    for library in (
        cu.LibraryLoadData(image, None, None, 0, None, None, 0),
        cu.LibraryLoadFromFile(path, None, None, 0, None, None, 0),
    ):
        kernel = cu.LibraryGetKernel(library, name)
        function = cu.KernelGetFunction(kernel)
        assert (cu.KernelGetName(kernel), cu.KernelGetParamInfo(kernel, 1)) == (name, (8, 24))
        assert int(cu.KernelGetLibrary(kernel)) == int(library)
        assert int(cu.FuncGetModule(function)) == int(cu.LibraryGetModule(library))
        cu.KernelSetAttribute(shared, 60000, kernel, 0)
        cu.FuncSetAttribute(function, shared, 70000)
        assert cu.KernelGetAttribute(shared, kernel, 0) == 60000
        assert cu.FuncGetAttribute(shared, function) == 70000
        cu.LibraryUnload(library)


def scenario_edges():
    _, stream = start()
    memory, function = zeros(4), store_kernel()[1]
    ids, shape = driver.CUlaunchAttributeID, dict.fromkeys(DIMENSIONS, 1)
    early, urgent = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    early.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    urgent.id, urgent.value.priority = ids.CU_LAUNCH_ATTRIBUTE_PRIORITY, -2
    how = filled(driver.CUlaunchConfig, hStream=stream, attrs=[early, urgent], numAttrs=2, **shape)

    cu.StreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    cu.LaunchKernelEx(how, function, store_params(memory, 1, 3), 0)
    cu.LaunchKernelEx(how, function, store_params(memory, 2, 2), 0)
    graph = cu.StreamEndCapture(stream)
    (first,), (second,), (data,), _ = cu.GraphGetEdges(graph, 1)
    assert (data.from_port, data.to_port, data.type) == (1, 0, 1)

    clone = cu.GraphClone(graph)
    first, second = (cu.GraphNodeFindInClone(node, clone) for node in (first, second))
    assert int(cu.GraphNodeGetDependencies(second, 1)[0][0]) == int(first)
    assert cu.GraphKernelNodeGetAttribute(second, urgent.id).priority == -2
    cu.GraphKernelNodeSetAttribute(
        first, urgent.id, filled(driver.CUkernelNodeAttrValue, priority=-1)
    )
    assert cu.GraphKernelNodeGetAttribute(first, urgent.id).priority == -1

    params = cu.GraphKernelNodeGetParams(second)
    third = cu.GraphAddKernelNode(clone, None, 0, params)
    arguments = store_params(memory, 3, 1)  # the parameters do not keep these alive
    params.kernelParams = arguments
    cu.GraphKernelNodeSetParams(third, params)
    cu.GraphAddDependencies(clone, [second], [third], [data], 1)
    replay(clone, stream)
    assert list(read(memory, 4)) == [3, 2, 1, 0]


def scenario_nodes():
    _, stream = start()
    memory, event, types = zeros(16), cu.EventCreate(0), driver.CUgraphNodeType
    device = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
    rows = filled(driver.CUDA_MEMCPY3D, WidthInBytes=1, Height=2, Depth=1, srcPitch=2, dstPitch=3)
    rows.srcMemoryType, rows.srcDevice = device, memory
    rows.dstMemoryType, rows.dstDevice = device, memory + 8

    cu.StreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    cu.MemsetD8Async(memory, 5, 4, stream)
    cu.Memcpy3DAsync(rows, stream)
    cu.EventRecordWithFlags(event, stream, driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
    graph = cu.GraphCreate(0)
    child = cu.GraphAddChildGraphNode(graph, None, 0, cu.StreamEndCapture(stream))
    wait = cu.GraphAddEventWaitNode(graph, [child], 1, event)
    cu.GraphAddEventRecordNode(graph, [wait], 1, event)

    inner = cu.GraphGetNodes(cu.GraphChildGraphNodeGetGraph(child), 3)[0]
    by_type = {cu.GraphNodeGetType(each): each for each in inner}
    fill, copy = by_type[types.CU_GRAPH_NODE_TYPE_MEMSET], by_type[types.CU_GRAPH_NODE_TYPE_MEMCPY]
    params = cu.GraphMemsetNodeGetParams(fill)
    params.value += 1
    cu.GraphMemsetNodeSetParams(fill, params)
    params = cu.GraphMemcpyNodeGetParams(copy)
    params.dstXInBytes = 1
    cu.GraphMemcpyNodeSetParams(copy, params)
    replay(cu.GraphClone(graph), stream)
    assert list(read(memory + 8, 6)) == [0, 6, 0, 0, 6, 0]
    flag = driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
    assert int(cu.GraphExecGetFlags(cu.GraphInstantiate(graph, flag))) == flag

    params = filled(driver.CUDA_MEM_ALLOC_NODE_PARAMS, bytesize=MIB)
    params.poolProps.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    params.poolProps.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    made = cu.GraphAddMemAllocNode(graph, None, 0, params)
    freed = cu.GraphAddMemFreeNode(graph, [made], 1, params.dptr)
    assert cu.GraphNodeGetType(freed) == types.CU_GRAPH_NODE_TYPE_MEM_FREE


if __name__ == "__main__":
    cu.Init(0)
    globals()[f"scenario_{sys.argv[1]}"]()
    print(*sorted(reached))
