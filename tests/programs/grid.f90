module grid
  integer :: row(4) = 0, sheet(3,2) = 0, band(-1:1) = 0, task(2) = 0
  real(8), allocatable :: heights(:), field(:,:)
  integer, pointer :: view(:)
  integer, target :: pool(6) = 0
  character(len=6) :: title = 'abcdef'
  type probe
    integer :: id
    real :: weights(2)
  end type
  type(probe) :: one, many(0:2)
  procedure(), pointer :: solver => null()
contains
  subroutine scale(values, count)
    integer :: values(:), count
    values(2) = values(2) * count
  end subroutine
end module

subroutine finish
  integer :: first, second
  common /pair/ first, second
  second = 12
end subroutine

program survey
  use grid
  integer :: i, j, first, second
  common /pair/ first, second
  do i = 1, 4
    row(i) = 7 * i
  end do
  do j = 1, 2
    do i = 1, 3
      sheet(i,j) = 10 * i + j
    end do
  end do
  band(-1) = 5
  task(2) = 8
  allocate(heights(3:5), field(2,0:2))
  heights = 0
  field = 0
  heights(4) = 0.25d0
  field(2,1) = 6.5d0
  view => pool(2:6:2)
  pool(4) = 44
  title(2:2) = 'X'
  one%weights(2) = 1.5
  many(2)%id = 9
  call scale(row, 3)
  second = 11
  call finish
end program
