"""Page plans as operators take them: a host tensor that holds a ticket, so that a new plan is no new graph."""

import torch
from torch import Tensor

from warpmark import PagePlan, PlanBuffer

# A CUDA graph that torch.compile recorded would replay its first plan for good, so these operators stay outside it.
PAGED_TAGS = (torch.Tag.cudagraph_unsafe,)

# The compiler would otherwise trace these, and turn their NumPy into tensors. They break the graph instead.
for owner, method in (PagePlan, "__init__"), (PlanBuffer, "__init__"), (PlanBuffer, "load"):
    setattr(owner, method, torch.compiler.disable(getattr(owner, method)))


def ticket_of(plan: PagePlan | PlanBuffer, *inputs: Tensor) -> Tensor:
    """`inputs` are the call's differentiable tensors."""
    if not isinstance(plan, PagePlan):
        if not isinstance(plan, PlanBuffer):
            raise TypeError(f"plan is a {type(plan).__name__}; expected a warpmark.PagePlan or PlanBuffer")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise TypeError("plan is a PlanBuffer, which has no backward pass; expected a PagePlan, or torch.no_grad()")
    return plan.ticket if isinstance(plan.ticket, Tensor) else torch.from_numpy(plan.ticket)
