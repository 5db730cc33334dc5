package pool

import (
	"bytes"
	"os"
	"testing"
)

func TestAllocStaysInside(t *testing.T) {
	s, err := Private(4096)
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	for _, step := range []struct{ size, align, offset int }{
		{10, 1, 0}, {64, 64, 64}, {4096, 1, -1}, {1, 8192, -1}, {-1, 1, -1}, {1, 0, -1}, {3968, 128, 128}, {1, 1, -1},
	} {
		part, err := s.Alloc(step.size, step.align)
		if step.offset < 0 {
			if err == nil {
				t.Errorf("%+v succeeded", step)
			}
		} else if err != nil || cap(part) != step.size || Addr(part)-Addr(s.Bytes()) != uint64(step.offset) {
			t.Errorf("%+v: %d bytes, %v", step, cap(part), err)
		}
	}
}

func TestSharedSegment(t *testing.T) {
	page := os.Getpagesize()
	made, file, err := Create("test", 4*page, page)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	defer made.Close()
	if file.Truncate(0) == nil || file.Truncate(int64(8*page)) == nil {
		t.Error("the size is not sealed")
	}
	if _, err := Attach(file, 5*page); err == nil {
		t.Error("attached past the end of the file")
	}
	attached, err := Attach(file, 4*page)
	if err != nil {
		t.Fatal(err)
	}
	defer attached.Close()
	for _, populate := range []func([]byte) error{Populate, populateByReading} {
		mine, theirs := made.Bytes()[page:], attached.Bytes()[page:]
		if err := populate(mine); err != nil {
			t.Fatal(err)
		}
		Word64(mine, 8).Store(42)
		if got := Word64(theirs, 8).Load(); got != 42 {
			t.Errorf("the other mapping holds %d", got)
		}
		if err := Discard(mine); err != nil || !bytes.Equal(theirs, make([]byte, len(theirs))) {
			t.Errorf("discarded pages are not zero: %v", err)
		}
	}
}

func TestViewReachesBeyondTheMapping(t *testing.T) {
	const size, part = 3 * maxStride, 64 << 10
	segment, file, err := CreateHead("test", size, part)
	if err != nil {
		t.Fatal(err)
	}
	defer segment.Close()
	offsets := []int{0, part, maxStride, size - part}
	for i, offset := range offsets {
		if _, err := file.WriteAt([]byte{byte(i + 1)}, int64(offset+part-1)); err != nil {
			t.Fatal(err)
		}
	}
	file.Close()
	for i, offset := range offsets {
		view, err := segment.View(offset, part)
		if err != nil || len(view) != part || view[part-1] != byte(i+1) {
			t.Fatalf("the view at %d has %d bytes, or the wrong ones: %v", offset, len(view), err)
		}
		Unmap(view)
	}
}
