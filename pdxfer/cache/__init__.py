"""What is stored: specs, pools, and the planner that copies between them."""
