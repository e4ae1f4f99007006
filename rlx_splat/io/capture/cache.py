"""Decoded photos, kept under a memory bound."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

from rlx_splat.capture import Photo, View
from rlx_splat.checks import check_integer
from rlx_splat.cores import thread_count


class PhotoCache:
    """The photos of `views`, by index. The least recently used leave first. Thread-safe.

    Photos are shared between callers, who must not change them. Use `close()` or a `with` block
    to drop the decoding that is still queued.
    """

    def __init__(self, views: Sequence[View], max_bytes: int) -> None:
        check_integer("max_bytes", max_bytes, 0)
        self.views = list(views)
        self.max_bytes = max_bytes
        self.nbytes = 0
        self._photos: OrderedDict[int, Photo] = OrderedDict()
        self._pending: dict[int, Future[Photo]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(thread_count(), "rlx-splat-photos")

    def __len__(self) -> int:
        return len(self.views)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get(self, index: int) -> Photo:
        """One photo. It is decoded at once if it is neither cached nor being decoded."""
        check_integer("index", index, 0, len(self) - 1)
        with self._lock:
            if index in self._photos:
                self._photos.move_to_end(index)
                return self._photos[index]
            future = self._pending.get(index)
            if decode_here := future is None or future.cancel():
                future = self._pending[index] = Future()
                future.set_running_or_notify_cancel()
        assert future is not None
        if decode_here:
            try:
                future.set_result(self._decode(index))
            except BaseException as error:
                future.set_exception(error)
        return future.result()

    def prefetch(self, indices: Iterable[int]) -> None:
        """Start to decode these photos in order, as many as fit the bound, and return at once.

        A photo that cannot be read raises its error in `get`.
        """
        room = self.max_bytes
        with self._lock:
            for index in dict.fromkeys(indices):
                check_integer("index", index, 0, len(self) - 1)
                view, photo = self.views[index], self._photos.get(index)
                room -= photo.nbytes if photo else 4 * view.width * view.height
                if room < 0:
                    break
                if photo:
                    self._photos.move_to_end(index)
                elif index not in self._pending:
                    self._pending[index] = self._pool.submit(self._decode, index)

    def wait(self) -> None:
        """Return once the photos that are queued have been decoded."""
        with self._lock:
            pending = list(self._pending.values())
        wait(pending)

    def close(self) -> None:
        """Cancel queued decoding, wait for what has started, and free the photos."""
        self._pool.shutdown(cancel_futures=True)
        with self._lock:
            self._photos.clear()
            self.nbytes = 0

    def _decode(self, index: int) -> Photo:
        photo = None
        try:
            photo = self.views[index].load()
            return photo
        finally:
            with self._lock:
                del self._pending[index]
                if photo and photo.nbytes <= self.max_bytes:
                    while self.nbytes + photo.nbytes > self.max_bytes:
                        self.nbytes -= self._photos.popitem(last=False)[1].nbytes
                    self._photos[index] = photo
                    self.nbytes += photo.nbytes
