"""Every kind of policy, behind one interface."""
