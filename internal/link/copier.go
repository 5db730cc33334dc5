package link

// A Copier is a link that does its own copying: in shortcuts for small writes
// and reads, where a call costs as much as the copy, and in its own way for large
// ones. The caller holds the guard. A shortcut that reports false has done
// nothing, and says nothing about the link.
type Copier interface {
	// Put is Reserve, copy and Commit, for all of p.
	Put(p []byte) bool
	// Get is Peek, copy and Release, for all of p.
	Get(p []byte) bool
	// PutFrame is Put for a FrameHeader and then p.
	PutFrame(kind byte, p []byte) bool
	// GetFrame undoes one PutFrame of that kind, if its bytes fit in p.
	GetFrame(kind byte, p []byte) (n int, ok bool)
	// Fill is copy, into room that Reserve has lent.
	Fill(room, p []byte) int
}

// FrameHeaderSize is the length of a FrameHeader in the stream, where it is little-endian.
const FrameHeaderSize = 8

// FrameHeader announces n bytes of a kind that the layer above defines.
func FrameHeader(kind byte, n int) uint64 { return uint64(n)<<8 | uint64(kind) }

// CopierOf returns l's Copier, or else one that has no shortcuts.
func CopierOf(l Link) Copier {
	if c, ok := l.(Copier); ok {
		return c
	}
	return plainCopier{}
}

type plainCopier struct{}

func (plainCopier) Put([]byte) bool                   { return false }
func (plainCopier) Get([]byte) bool                   { return false }
func (plainCopier) PutFrame(byte, []byte) bool        { return false }
func (plainCopier) GetFrame(byte, []byte) (int, bool) { return 0, false }
func (plainCopier) Fill(room, p []byte) int           { return copy(room, p) }
