"""A torch model as the rest of the package sees it: named tensors, their copies, and the devices that hold them."""
